"""Any number of hosts on one machine, each of which can be cut off."""

import secrets
import subprocess

import pytest


def _ip(*arguments, script=None):
    subprocess.run(["ip", *arguments], input=script, check=True, capture_output=True, text=True)


class Bridge:
    """A new network namespace for each host, on a bridge that is joined to nothing else."""

    def __init__(self, stack, hosts):
        self.addresses = {host: f"10.0.0.{number}" for number, host in enumerate(hosts, 1)}
        self._hub = f"cleave-test-{secrets.token_hex(4)}"
        try:
            for name in (self._hub, *map(self._namespace, hosts)):
                _ip("netns", "add", name)
                stack.callback(_ip, "netns", "delete", name)
            _ip("-n", self._hub, "link", "add", "name", "hub", "up", "type", "bridge")
            for host in hosts:
                self._plug_in(host)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs to make network namespaces: {getattr(error, 'stderr', error)}")

    def _namespace(self, host):
        return f"{self._hub}-{host}"

    def _plug_in(self, host):
        port = ["link", "add", "name", host, "master", "hub", "up"]
        peer = ["peer", "name", "wire", "netns", self._namespace(host)]
        _ip("-n", self._hub, *port, "type", "veth", *peer)
        script = f"address add {self.addresses[host]}/24 dev wire\nlink set lo up\nlink set wire up"
        _ip("-n", self._namespace(host), "-batch", "-", script=script)

    def set_link(self, host, state):
        _ip("-n", self._hub, "link", "set", "dev", host, state)

    def prefix(self, host):
        """Runs the command that follows on that host, with the same process id."""
        return ["ip", "netns", "exec", self._namespace(host)]
