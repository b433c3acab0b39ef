"""Search for a bug fix: fork, test one patch in each child, and keep the best child.

Run it with the variables of `agentenv env`. A real search would ask a model for the patches.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import httpx
from e2b import Sandbox

PROGRAM = """
def median(values):
    middle = len(values) // 2
    return values[middle]
"""
TESTS = """
from program import median
cases = [([1], 1), ([9, 1, 5], 5), ([1, 3], 2), ([4, 1, 3, 2], 2.5)]
print(sum(median(values) == expected for values, expected in cases))
"""
PATCHES = [
    "s/    middle = /    values = sorted(values)\\n&/",
    "s|return values.middle.|return (values[middle] + values[~middle]) / 2|",
    "s|// 2|// 2 - 1|",
    "s/return .*/return max(values)/",
]

api_url = os.environ.get("E2B_API_URL") or f"https://api.{os.environ['E2B_DOMAIN']}"
api_client = httpx.Client(base_url=api_url, headers={"X-API-Key": os.environ["E2B_API_KEY"]})


def score_patch(sandbox: Sandbox, patch: str) -> int:
    script = 'sed -i "$PATCH" program.py; python3 -B tests.py || echo 0'
    return int(sandbox.commands.run(script, envs={"PATCH": patch}).stdout)


root = best_sandbox = Sandbox.create()
root.files.write("program.py", PROGRAM)
root.files.write("tests.py", TESTS)
best_score = score_patch(root, "")
while best_score < 4:
    children = best_sandbox.fork(count=len(PATCHES))
    with ThreadPoolExecutor() as executor:
        scores = list(executor.map(score_patch, children, PATCHES))
    if max(scores) <= best_score:
        break
    best_score, best_sandbox = max(scores), children[scores.index(max(scores))]
    for child in children:
        if child is not best_sandbox:
            child.kill()

# Roll the root back to the best child's state. The root keeps its own ID and tokens.
best_snapshot_id = best_sandbox.create_snapshot().snapshot_id
root_path = f"/sandboxes/{root.sandbox_id}"
api_client.post(f"{root_path}/rollback", json={"snapshotID": best_snapshot_id}).raise_for_status()
Sandbox.delete_snapshot(best_snapshot_id)
print(root.files.read("program.py"), f"passes {'all ' * (best_score == 4)}{best_score} tests")
print("pruned", len(api_client.delete(f"{root_path}/tree").raise_for_status().json()), "sandboxes")
