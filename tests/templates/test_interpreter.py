"""An end-to-end test of the code interpreter template, through E2B's code interpreter SDK."""

import base64

import pytest
from e2b import SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_code_interpreter_template_supports_sdk(
    require_thorough_option, builder_node, interpreter_wheels
):
    offline_environment = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(interpreter_wheels)}
    build_result = builder_node.run_cli("build", "code-interpreter-v1", **offline_environment)
    assert build_result.returncode == 0, build_result.stderr
    sandbox = Sandbox.create(envs={"A": "sandbox's"})

    execution = sandbox.run_code(
        "import os, sys; x = 41; print('ü\\u2028'); print(1, file=sys.stderr); x"
    )
    assert "".join(execution.logs.stdout) == "ü\u2028\n"
    assert "".join(execution.logs.stderr) == "1\n"
    assert execution.text == "41"
    assert execution.execution_count == 1
    error = sandbox.run_code("1 / 0").error
    assert error.name == "ZeroDivisionError"
    assert "1 / 0" in error.traceback
    assert sandbox.run_code("os.environ['A']", envs={"A": "override"}).text == "'override'"
    assert sandbox.run_code("print(os.environ['A'])").logs.stdout[0].strip() == "sandbox's"

    (data_frame,) = sandbox.run_code("import pandas; pandas.DataFrame({'a': [1, None]})").results
    assert data_frame.data == {"a": [1, None]}
    assert "<table" in data_frame.html
    plot_code = (
        "import matplotlib.pyplot as plt; plt.plot([1, 2], [3, 4]); plt.title('T'); plt.show()"
    )
    (figure,) = sandbox.run_code(plot_code).results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    assert figure.chart.title == "T"
    assert figure.chart.elements[0].points == [(1, 3), (2, 4)]

    (child,) = sandbox.fork()
    execution = child.run_code("x += 1; x, os.environ['E2B_SANDBOX_ID']")
    assert execution.text == f"(42, '{child.sandbox_id}')"
    with pytest.raises(TimeoutException):
        sandbox.run_code("import time; time.sleep(600)", timeout=1)
    assert sandbox.run_code("x", timeout=30).text == "41"

    context = sandbox.create_code_context(cwd="/tmp", language="bash")
    execution = sandbox.run_code("y=1; echo $PWD $A", context=context)
    assert execution.logs.stdout[0].strip() == "/tmp sandbox's"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("echo [$y]", context=context).logs.stdout[0].strip() == "[]"
    sandbox.remove_code_context(context)
    assert len(sandbox.list_code_contexts()) == 1
    with pytest.raises(SandboxException, match="must be one of python, bash"):
        sandbox.run_code("1", language="cobol")
    assert sandbox.run_code("os._exit(1)").error.name == "DeadKernelError"
