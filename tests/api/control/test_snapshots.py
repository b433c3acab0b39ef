"""The names and tags of snapshots."""

import pytest
from e2b import Sandbox, SandboxException, SandboxQuery


def test_snapshot_name_resolves_to_latest_snapshot_for_each_tag(node, sandbox):
    def create_snapshot(name, file_content):
        sandbox.files.write("file", file_content)
        return sandbox.create_snapshot(name=name)

    def read_snapshot_file(reference):
        with Sandbox.create(reference) as restored_sandbox:
            return restored_sandbox.files.read("file")

    default_snapshot = create_snapshot("Work", "1")
    default_id = default_snapshot.snapshot_id
    tagged_id = create_snapshot("work:v1.0", "2").snapshot_id
    create_snapshot("my-team/work", "3")
    assert (default_id, default_snapshot.names) == ("agentenv/work:default", ["agentenv/work"])
    assert read_snapshot_file("work") == "3"
    assert read_snapshot_file(default_id) == "3"
    assert read_snapshot_file(tagged_id) == "2"
    snapshots = Sandbox.list_snapshots(name="work").next_items()
    assert [snapshot.snapshot_id for snapshot in snapshots] == [default_id, tagged_id]
    assert Sandbox.list_snapshots(name="other").next_items() == []
    with pytest.raises(SandboxException, match=r"404: tag 'v2' does not exist"):
        read_snapshot_file("work:v2")

    with Sandbox.create("work") as restored_sandbox:
        (info,) = Sandbox.list(SandboxQuery(template="work")).next_items()
        assert (info.sandbox_id, info.name) == (restored_sandbox.sandbox_id, "work")
        with pytest.raises(SandboxException, match="in use"):
            Sandbox.delete_snapshot("work")
    assert not Sandbox.delete_snapshot("work:v2")
    assert Sandbox.delete_snapshot(default_id)
    assert not Sandbox.delete_snapshot(default_id)
    assert read_snapshot_file(tagged_id) == "2"
    assert Sandbox.delete_snapshot(tagged_id)
    assert node.http.get("/templates/aliases/work").status_code == 404


@pytest.mark.parametrize("name", ["base", "a b", "a/b/c", "a:", "a:b:c", "../x/y", "x" * 129])
def test_invalid_snapshot_name_is_rejected(node, sandbox, name):
    response = node.http.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", json={"name": name})
    assert response.status_code == 400
