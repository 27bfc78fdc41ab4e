"""Several hosts on one machine."""

import secrets
import subprocess

import pytest


class TwoHosts:
    """Two new network namespaces, joined to each other by a veth pair and to nothing else."""

    ADDRESSES = ("10.0.0.1", "10.0.0.2")

    def __init__(self, stack):
        self.stack = stack
        self._names = [f"cleave-test-{secrets.token_hex(4)}" for _ in self.ADDRESSES]
        try:
            for name in self._names:
                self._ip("netns", "add", name)
                stack.callback(self._ip, "netns", "delete", name)
            pair = ["wire", "type", "veth", "peer", "name", "wire", "netns", self._names[1]]
            self._ip("-n", self._names[0], "link", "add", *pair)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs to make network namespaces: {getattr(error, 'stderr', error)}")
        for name, address in zip(self._names, self.ADDRESSES, strict=True):
            self._ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                self._ip("-n", name, "link", "set", device, "up")

    def _ip(self, *arguments):
        subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)

    def set_link(self, state):
        self._ip("-n", self._names[1], "link", "set", "wire", state)

    def prefix(self, host):
        """Runs the command that follows on that host."""
        return ["ip", "netns", "exec", self._names[host]]
