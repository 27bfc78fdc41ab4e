"""Several hosts on one machine."""

import secrets
import shlex
import subprocess

import pytest

from support.command import Command


class TwoHosts:
    """Two new network namespaces, joined to each other by a veth pair and to nothing else."""

    ADDRESSES = ("10.0.0.1", "10.0.0.2")
    NAMES = ("node01", "node02")

    def __init__(self, stack, folder):
        self.stack = stack
        self._hosts_files = [folder / f"hosts-of-{name}" for name in self.NAMES]
        for own, path in zip(self.NAMES, self._hosts_files, strict=True):
            # As Debian sets it up: a host's own name is on loopback.
            known = dict(zip(self.NAMES, self.ADDRESSES, strict=True)) | {own: "127.0.1.1"}
            lines = [f"{address} {name}\n" for name, address in known.items()]
            path.write_text("127.0.0.1 localhost\n" + "".join(lines))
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

    def named_prefix(self, host):
        """The same, with a host name, and with the names of both."""
        name = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'
        own = [self.NAMES[host], str(self._hosts_files[host])]
        return [*self.prefix(host), "unshare", "--uts", "sh", "-c", name, *own]

    def remote_shell(self, folder):
        """Stands in for ssh to the second host: it passes on no variable, and no token file."""
        there = shlex.join([f"XDG_CONFIG_HOME={folder / 'second'}", *self.named_prefix(1)])
        path = folder / "remote-shell"
        path.write_text(
            '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nshift\n'
            f'exec env -i PATH="$PATH" {there} sh -c "$*"\n'
        )
        path.chmod(0o755)
        return path

    def add_name(self, name, host, *more):
        for path in self._hosts_files:
            with path.open("a") as file:
                file.writelines(f"{address} {name}\n" for address in (self.ADDRESSES[host], *more))

    def start(self, host, program, *arguments, **options):
        """A Command there, which ends with the test."""
        command = Command(*arguments, program=program, prefix=self.named_prefix(host), **options)
        return self.stack.enter_context(command)
