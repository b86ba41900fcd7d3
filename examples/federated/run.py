"""Runs this Flower app on a SuperLink and three SuperNodes that listen on 127.0.0.1 only, and then stops them."""

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

HOST = "127.0.0.1"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def configure_flower(home, address):
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text(f'[superlink.example]\naddress = "{address}"\ninsecure = true\n')
    os.environ.update(
        FLWR_HOME=str(home),
        FLWR_TELEMETRY_ENABLED="0",
        FLWR_DISABLE_UPDATE_CHECK="1",
        FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
        PATH=sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],  # Flower starts its programs by name
        no_proxy=HOST,
    )


@contextlib.contextmanager
def running(log, *command):
    """Runs a program in a process group of its own, so that whatever it starts is stopped with it."""
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for_port(process, port):
    while process.poll() is None:
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection((HOST, port)):
            return
        time.sleep(0.1)
    sys.exit("The SuperLink did not start. See superlink.log in the output folder.")


def deploy(folder, run_config, timeout):
    link_port, *node_ports = free_ports(4)
    address = f"{HOST}:{link_port}"
    configure_flower(folder / "flower", address)
    with contextlib.ExitStack() as stack:

        def start(name, command, *more):
            return stack.enter_context(running(folder / f"{name}.log", *command.split(), "--insecure", *more))

        link = start("superlink", f"flower-superlink --host {HOST} --port {link_port} --isolation process")
        wait_for_port(link, link_port)
        # This runs the ServerApp. Left to the SuperLink, it would start outside the groups that `running` stops.
        start("server", f"flower-superexec --runtime-api-address {address}")
        for client, port in enumerate(node_ports):
            command = f"flower-supernode --host {HOST} --port {port} --superlink {address}"
            files = f'artifact="{folder}/artifact" data="{folder}/client{client}.npz"'
            start(f"client{client}", command, "--node-config", files)
        command = ["flwr", "run", Path(__file__).parent, "example", "--stream"]
        subprocess.run([*command, "--run-config", f'folder="{folder}" {run_config}'], check=True, timeout=timeout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/federated"), help="the folder that build.py wrote")
    parser.add_argument("--run-config", default="", help="changes to pyproject.toml's values, such as 'mu=0 rounds=5'")
    parser.add_argument("--timeout", type=float, default=600, help="in seconds")
    options = parser.parse_args()
    folder = options.out.resolve()
    if not (folder / "artifact").exists():
        sys.exit(f"There is no artifact in {folder}. Run build.py first.")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # clean up as after Ctrl-C

    trained = folder / "trained.safetensors"
    trained.unlink(missing_ok=True)
    deploy(folder, options.run_config, options.timeout)
    if not trained.exists():  # `flwr run` succeeds even if the app fails
        sys.exit(f"The run failed. The logs are in {folder}.")
    print(f"The weights are in {trained}.")


if __name__ == "__main__":
    main()
