"""Stands in for `docker`, with no container: it records its arguments in $STORE/NODE/calls.

An image is the file $STORE/NODE/NAME, and its one layer is that file's hash. `run` starts the entry
point with only the variables of -e, and with each mounted path replaced by its source.
"""

import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

store = Path(os.environ["STORE"], "node" + os.environ["BRAID_LAB_NODE"])
store.mkdir(parents=True, exist_ok=True)
words = sys.argv[1:]
with open(store / "calls", "a") as calls:
    print(json.dumps(words), file=calls)


def values_of(flag, flags):
    return [flags[i + 1] for i, word in enumerate(flags) if word == flag]


def run():
    at = words.index("--entrypoint")
    mounts = [value.split(":")[:2] for value in values_of("-v", words[:at])]

    def outside(text):
        for source, target in mounts:
            text = text.replace(target, source) if target.startswith("/opt/braid/") else text
        return str(store) if text == "/opt/braid" else text

    settings = {"PATH": os.environ["PATH"]}
    for setting in values_of("-e", words[:at]):
        name, given, value = setting.partition("=")
        settings[name] = outside(value) if given else os.environ[name]
    command = [outside(word) for word in [words[at + 1], *words[at + 3 :]]]
    os.execve(command[0], command, settings)


if words[0] == "run":
    run()
elif words[0] == "load":
    if (store / "full").exists():
        sys.exit("no space left on device")
    name = sys.stdin.buffer.readline().decode().strip()
    with open(store / name, "wb") as image:
        shutil.copyfileobj(sys.stdin.buffer, image)
elif not (store / words[-1]).exists():
    print("[]")
    sys.exit(f"Error response from daemon: No such image: {words[-1]}")
elif words[0] == "save":
    sys.stdout.buffer.write(words[-1].encode() + b"\n" + (store / words[-1]).read_bytes())
else:
    data = (store / words[-1]).read_bytes()
    layers = {"Layers": ["sha256:" + hashlib.sha256(data).hexdigest()]}
    print(json.dumps([{"Size": len(data), "RootFS": layers, "Config": {"Env": ["A=b"]}}], indent=2))
