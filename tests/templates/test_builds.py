"""Tests for template builds through the SDK: steps, caching, tags, failures and restarts."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import (
    BuildException,
    RateLimitException,
    Sandbox,
    SandboxException,
    Template,
    TemplateException,
    wait_for_port,
    wait_for_process,
    wait_for_url,
)

from tests.workloads import run_command
from tools.testbed import harness, leaks
from tools.testbed.images import build_tar
from tools.testbed.internet import WEB_ADDRESS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def alpine_image(registry, busybox_layer):
    """The reference of an image that, like Alpine, contains only BusyBox."""
    return registry.push_image(
        "alpine", [busybox_layer], Env=["PATH=/opt/bin:/bin:/usr/bin", "A=from image"]
    )


@pytest.fixture(scope="module")
def ubuntu_image(registry, debian_rootfs_tar):
    """The reference of a Debian image that, like Ubuntu, already has an account with UID 1000."""
    passwd_data = b"root:x:0:0::/root:/bin/bash\nubuntu:x:1000:1000::/home/ubuntu:/bin/bash"
    layers = [debian_rootfs_tar.read_bytes(), build_tar({"etc/passwd": passwd_data})]
    return registry.push_image("ubuntu", layers, Env=["PATH=/opt/bin:/usr/bin:/bin"], User="nobody")


def build_template(template, name="test", **options):
    """Build `template`, and return the messages in the build's log."""
    messages = []
    Template.build(
        template, name, on_build_logs=lambda entry: messages.append(entry.message), **options
    )
    return messages


@pytest.mark.portable
@pytest.mark.slow_in_production
def test_build_from_base_template_runs_steps(builder_node):
    template = Template().from_base_image().run_cmd("echo built > file; sudo -b sleep 600")
    build_template(template.set_user("nobody"))
    assert run_command(Sandbox.create("test"), "cat /home/user/file; pwd").split() == ["built", "/"]


def test_sandbox_inherits_results_of_build_steps(builder_node, internet, alpine_image):
    template = (
        Template()
        .from_image(alpine_image)
        .run_cmd("id -un > first; pwd >> first; sleep 600 &")
        .set_envs({"B": '$A, ${NONE:-"x"}, $(id) `id` \\$A $$ $1', "APP": "/srv"})
        .set_workdir("$APP")
        .set_workdir("app")
        .run_cmd("busybox wget -qO fetched web.test; id -un > /by-root", user="root")
        .set_user("4321")
        .run_cmd("id -un >> /home/user4321/name; sysctl -n kernel.ostype; ps -e; ip -br link")
        .set_user("builder")
    )
    build = Template.build(template, "test", cpu_count=1, memory_mb=512, min_free_disk_mb=20_000)
    sandbox = Sandbox.create("test", envs={"APP": "override"})
    output = run_command(sandbox, "cat /home/user/first /by-root fetched")
    assert output.split() == ["user", "/home/user", "root", WEB_ADDRESS]
    output = run_command(sandbox, "id -un; pwd; stat -c %U .; echo $PATH $APP")
    assert output.split() == ["builder", "/srv/app", "user", "/opt/bin:/bin:/usr/bin", "override"]
    assert run_command(sandbox, 'echo "$B"') == 'from image, "x", $(id) `id` $A $$ $1'
    assert sandbox.files.write("relative", "").path == "/home/builder/relative"
    assert [entry.name for entry in sandbox.files.list("")] == ["fetched"]
    assert "sleep" not in run_command(sandbox, "busybox ps")
    assert f"BUILD_ID={build.build_id}" in sandbox.files.read("/.e2b")
    free_disk_mb = int(run_command(sandbox, "df -m / | tail -n 1").split()[3])
    assert 20_000 <= free_disk_mb < 22_000
    assert run_command(sandbox, "id -u; id -g", user="1234:10").split() == ["1234", "10"]

    (child,) = sandbox.fork()
    child.pause(keep_memory=False)
    output = run_command(child.connect(), "id -un; pwd; echo $A")
    assert output.split() == ["builder", "/srv/app", "from", "image"]


def test_copy_step_sets_paths_owners_and_modes(builder_node, alpine_image, tmp_path):
    for name in "dir/a", "dir/sub/b", "one.txt", "two.txt", f"dir/{'long ü' * 30}":
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "dir/hardlink").hardlink_to(tmp_path / "dir/a")
    (tmp_path / "dir/link").symlink_to("/absolute")
    template = (
        Template(file_context_path=tmp_path)
        .from_image(alpine_image)
        .copy("dir", "merged", mode=0o750)
        .copy("one.txt", "merged")
        .copy("one.txt", "/new/renamed", user="root")
        .copy("*.txt", "/globbed/", user="77")
        .set_workdir("/work")
        .copy("two.txt", "into/")
    )
    build_template(template)
    script = "find /home/user/merged /new /globbed /work ! -type d -exec stat -c '%n %u:%g %a' {} +"
    assert sorted(run_command(Sandbox.create("test"), script).splitlines()) == [
        "/globbed/one.txt 77:77 644",
        "/globbed/two.txt 77:77 644",
        "/home/user/merged/a 1000:1000 750",
        "/home/user/merged/hardlink 1000:1000 750",
        "/home/user/merged/link 1000:1000 777",
        f"/home/user/merged/{'long ü' * 30} 1000:1000 750",
        "/home/user/merged/one.txt 1000:1000 644",
        "/home/user/merged/sub/b 1000:1000 750",
        "/new/renamed 0:0 644",
        "/work/into/two.txt 1000:1000 644",
    ]
    assert Sandbox.create("test").files.get_info("merged").mode == 0o750

    # The signature of an upload URL is valid for only one file hash.
    upload_url = builder_node.http.get("/templates/test/files/abc").json()["url"]
    assert httpx.put(upload_url.replace("/abc", "/abd"), content=b"x").status_code == 401


def test_changed_or_forced_step_invalidates_later_steps(builder_node, alpine_image, tmp_path):
    def build_and_read_uuids(*, ignore_cache=False):
        """Return the random UUIDs that the RUN steps before and after a COPY step wrote."""
        append_uuid = "cat /proc/sys/kernel/random/uuid >> log"
        template = Template(file_context_path=tmp_path).from_image(alpine_image)
        template = template.run_cmd(append_uuid).copy("file", "file")
        if ignore_cache:
            template = template.skip_cache()
        build = Template.build(template.run_cmd(append_uuid), "test")
        with Sandbox.create("test") as sandbox:
            assert build.build_id in sandbox.files.read("/.e2b")
            return sandbox.files.read("log").split()

    (tmp_path / "file").write_text("one")
    first_uuid, second_uuid = build_and_read_uuids()
    assert build_and_read_uuids() == [first_uuid, second_uuid]
    forced_uuids = build_and_read_uuids(ignore_cache=True)
    assert build_and_read_uuids() == forced_uuids
    (tmp_path / "file").write_text("two")
    changed_uuids = build_and_read_uuids()
    assert forced_uuids[0] == changed_uuids[0] == first_uuid
    assert len({second_uuid, forced_uuids[1], changed_uuids[1]}) == 3


def test_start_command_runs_once_and_is_inherited(builder_node, ubuntu_image):
    start_command = "echo $AT_BUILD$AT_CREATE $$ >> starts; exec busybox httpd -f -p 8000 -h /etc"
    ready_checks = (
        wait_for_port(8000),
        wait_for_url("http://localhost:8000/hosts"),
        wait_for_process("busybox"),
    )
    ready_command = " && ".join(check.get_cmd() for check in ready_checks)
    template = Template().from_image(ubuntu_image).set_envs({"AT_BUILD": "build"})
    build_template(template.set_start_cmd(start_command, ready_command))
    build_template(Template().from_template("test").run_cmd("rm -f starts"), "child")
    for template_name in "test", "child":
        sandbox = Sandbox.create(template_name, envs={"AT_CREATE": "create"})
        variable_values, pid = run_command(sandbox, "cat starts").split()
        assert variable_values == "build"
        assert run_command(sandbox, f"cat /proc/{pid}/comm") == "busybox"
        output = run_command(sandbox, "id -u; echo $PATH; touch /usr/local/bin/x /code/x")
        assert output.split() == ["1001", "/opt/bin:/usr/bin:/bin"]


@pytest.mark.parametrize(
    ("configure_template", "expected_step", "expected_message"),
    [
        (
            lambda template: template.run_cmd("true").run_cmd("echo output; exit 3"),
            "2",
            "exit status 3\noutput",
        ),
        (
            lambda template: template.run_cmd("whoami", user="root123"),
            "1",
            "failed to run command 'whoami': command failed: unauthenticated: "
            "invalid username: 'root123'",
        ),
        (
            lambda template: template.set_start_cmd("exit 4", "false"),
            "finalize",
            "'exit 4': exit status 4",
        ),
        (lambda _: Template().from_template("absent"), "base", "'absent' not found"),
    ],
    ids=["run-step", "unknown-user", "start-command", "missing-base"],
)
def test_build_failure_reports_step_and_cause(
    builder_node, alpine_image, configure_template, expected_step, expected_message
):
    template = configure_template(Template().from_image(alpine_image))
    build = Template.build_in_background(template, "test")
    harness.wait_until(lambda: Template.get_build_status(build).status.value == "error")
    reason = Template.get_build_status(build).reason
    assert expected_message in reason.message
    assert reason.step == expected_step
    with pytest.raises(SandboxException, match=f"404: tag '{build.build_id}' does not exist"):
        Sandbox.create(f"test:{build.build_id}")


def test_names_and_tags_resolve_to_builds(builder_node, alpine_image):
    def define_template(version):
        return Template().from_image(alpine_image).set_envs({"VERSION": version})

    def read_version(reference):
        with Sandbox.create(reference) as sandbox:
            return run_command(sandbox, "echo $VERSION")

    first_build = Template.build(define_template("1"), "my-team/Test:v1", tags=["stable"])
    with pytest.raises(SandboxException, match="tag 'default' does not exist"):
        read_version("test")
    second_build = Template.build(
        define_template("2"), "test", tags=["default", "stable"], max_cpu_count=2, cpu_count=1
    )
    assert first_build.template_id == second_build.template_id
    assert first_build.tags == ["v1", "stable"]
    assert read_version("test") == "2"
    assert read_version("test:v1") == "1"
    assert read_version("test:stable") == "2"

    assert Template.assign_tags("test:v1", ["stable"]).build_id == first_build.build_id
    Template.remove_tags("test", ["v1", "stable"])
    tags = Template.get_tags("my-team/test")
    assert [(tag.tag, tag.build_id) for tag in tags] == [("default", second_build.build_id)]
    assert read_version(f"test:{first_build.build_id}") == "1"
    assert run_command(Sandbox.create("test", cpu_count=2), "busybox nproc") == "2"
    with pytest.raises(TemplateException, match="400"):
        Template.remove_tags("test", "default")
    with pytest.raises(TemplateException, match="400"):
        Template.assign_tags("test", "a b")

    assert Template.exists("test") is True
    assert Template.exists("test:v1") is False
    assert Template.exists("x") is False
    assert Template.get_info("test").default_build.build_id == second_build.build_id
    build_ids = [build.build_id for build in Template.list_builds("test").next_items()]
    assert build_ids == [second_build.build_id, first_build.build_id]
    template_names = [template.names for template in Template.list().next_items()]
    assert template_names == [["agentenv/test"], ["agentenv/base"]]

    with pytest.raises(TemplateException, match="in use"):
        Template.delete("test")
    assert Template.delete(f"test:{second_build.build_id}")
    assert read_version(f"test:{first_build.build_id}") == "1"


def test_identical_builds_run_once_and_cancel_different_build(builder_node, alpine_image):
    def define_template(command):
        return Template().from_image(alpine_image).run_cmd(command)

    superseded_build = Template.build_in_background(define_template("sleep 600"), "test")
    assert Template.get_build_status(superseded_build).status.value == "building"
    uncached_template = define_template(f"echo executed; : {time.time()}")
    with ThreadPoolExecutor(4) as executor:
        build_logs = list(executor.map(build_template, [uncached_template] * 4))
    assert sum(messages.count("executed") for messages in build_logs) == 1
    assert "cancelled by build" in Template.get_build_status(superseded_build).reason.message

    # The teardown deletes the template during this build, and then checks for leaks.
    Template.build_in_background(define_template("sleep 600"), "test:unfinished")


def test_restart_preserves_builds_and_cache_and_fails_unfinished_builds(start_node, alpine_image):
    node = start_node(leaks.CACHED_RESOURCE_TYPES, sandbox_max_running=1)
    template = Template().from_image(alpine_image).run_cmd("echo built > file")
    build_template(template)
    slow_template = Template().from_image(alpine_image).run_cmd("sleep 600")
    interrupted_build = Template.build_in_background(slow_template, "test")
    node.restart(signal.SIGKILL)
    assert "stopped during the build" in Template.get_build_status(interrupted_build).reason.message
    assert Sandbox.create("test").files.read("file") == "built\n"
    assert "CACHED" in build_template(template)
    with pytest.raises(RateLimitException, match="maximum number of concurrent"):
        Sandbox.create("test")


def test_cli_builds_dockerfile_with_bom_and_crlf(builder_node, alpine_image, tmp_path):
    dockerfile_lines = [
        f"FROM {alpine_image}",
        "ARG NAME=world",
        "WORKDIR /app",
        "COPY . .",
        "RUN echo $NAME \\",
        "> out",
    ]
    (tmp_path / "Dockerfile").write_text("\n".join(dockerfile_lines), "utf-8-sig", newline="\r\n")
    result = builder_node.run_cli(
        "build", tmp_path, "--name", "test", "--cpus", "1", "--memory-mb", "512"
    )
    assert "RUN echo $NAME" in result.stderr, result.stderr
    sandbox = Sandbox.create("test")
    output = run_command(sandbox, "id -un; cat out; ls")
    assert output.split() == ["user", "world", "Dockerfile", "out"]
    assert sandbox.get_info().memory_mb == 512

    (tmp_path / "Dockerfile").write_text("RUN true")
    assert "must contain a FROM" in builder_node.run_cli("build", tmp_path, "--name", "test").stderr
    with pytest.raises(BuildException, match="memoryMB must be from 256"):
        build_template(Template(), memory_mb=64)
