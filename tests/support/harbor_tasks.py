"""Writes small tasks in Harbor's format."""

GREETED = '[ "$(cat /app/greeting 2>/dev/null)" = hello ]'


def paying_for(condition):
    return f"#!/bin/bash\nif {condition}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"


def write_task(folder, image="some-image", toml="", **changes):
    """Write a task that asks for a greeting. A keyword such as `tests__test_sh` replaces or removes a file."""
    files = {
        "task.toml": toml,
        "instruction.md": "<!-- a canary 123 -->\n# canary too\n\nWrite hello to /app/greeting.\n",
        "environment/Dockerfile": f"FROM {image}\nWORKDIR /app\n",
        "tests/test.sh": paying_for(GREETED),
        "solution/solve.sh": "#!/bin/bash\necho hello > greeting\n",
    }
    for key, content in changes.items():
        stem, _, suffix = key.replace("__", "/").rpartition("_")
        files[f"{stem}.{suffix}" if stem else suffix] = content
    for name, content in files.items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder
