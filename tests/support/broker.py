"""librdkafka's mock cluster, which speaks Kafka's protocol on free ports of loopback."""

import ctypes
import functools
from ctypes import c_char_p, c_int, c_size_t, c_void_p

_PRODUCER = 0
_COPY_THE_VALUE = 2
_SIGNATURES = {
    "conf_new": (c_void_p,),
    "conf_set": (c_int, c_void_p, c_char_p, c_char_p, c_char_p, c_size_t),
    "new": (c_void_p, c_int, c_void_p, c_char_p, c_size_t),
    "destroy": (None, c_void_p),
    "topic_new": (c_void_p, c_void_p, c_char_p, c_void_p),
    "topic_destroy": (None, c_void_p),
    "produce": (c_int, c_void_p, c_int, c_int, c_char_p, c_size_t, c_char_p, c_size_t, c_void_p),
    "flush": (c_int, c_void_p, c_int),
    "mock_cluster_new": (c_void_p, c_void_p, c_int),
    "mock_cluster_destroy": (None, c_void_p),
    "mock_cluster_bootstraps": (c_char_p, c_void_p),
    "mock_topic_create": (c_int, c_void_p, c_char_p, c_int, c_int),
    "mock_topic_set_error": (None, c_void_p, c_char_p, c_int),
    "mock_broker_set_down": (c_int, c_void_p, c_int),
    "mock_broker_set_up": (c_int, c_void_p, c_int),
}


@functools.cache
def _function(name):
    function = getattr(ctypes.CDLL("librdkafka.so.1"), f"rd_kafka_{name}")
    function.restype, *function.argtypes = _SIGNATURES[name]
    return function


def _call(name, *arguments):
    return _function(name)(*(a.encode() if isinstance(a, str) else a for a in arguments))


def _client(settings):
    conf = _call("conf_new")
    for name, value in (settings | {"log_level": "0"}).items():
        assert _call("conf_set", conf, name, value, None, 0) == 0
    return _call("new", _PRODUCER, conf, None, 0)


class Broker:
    """It has one topic, of which it keeps the last 5 MB in each partition."""

    topic = "clicks"

    def __init__(self, partitions=1, brokers=1, compression="none"):
        self.partitions = partitions
        self._brokers = range(1, brokers + 1)
        self._host = _client({})
        self._cluster = _call("mock_cluster_new", self._host, brokers)
        assert _call("mock_topic_create", self._cluster, self.topic, partitions, 1) == 0
        addresses = _call("mock_cluster_bootstraps", self._cluster).decode()
        self.url = f"kafka://{addresses}/{self.topic}"
        self._producer = _client(
            {
                "bootstrap.servers": addresses,
                "compression.codec": compression,
                "batch.num.messages": "1000",
                "reconnect.backoff.max.ms": "100",
            }
        )
        self._topic = _call("topic_new", self._producer, self.topic, None)
        self._sent = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _call("topic_destroy", self._topic)
        _call("destroy", self._producer)
        _call("mock_cluster_destroy", self._cluster)
        _call("destroy", self._host)

    def send(self, messages):
        """To each partition in turn. A message is text, bytes, or None for a tombstone."""
        for message in messages:
            value = message.encode() if isinstance(message, str) else message
            partition = self._sent % self.partitions
            place = (self._topic, partition, _COPY_THE_VALUE)
            assert _call("produce", *place, value, len(value or b""), None, 0, None) == 0
            self._sent += 1
            if self._sent % 50_000 == 0:
                self._flush()
        self._flush()

    def _flush(self):
        assert _call("flush", self._producer, 30_000) == 0

    def set_reachable(self, reachable):
        for broker in self._brokers:
            _call(
                "mock_broker_set_up" if reachable else "mock_broker_set_down", self._cluster, broker
            )

    def deny_the_topic(self):
        unknown_topic = 3
        _call("mock_topic_set_error", self._cluster, self.topic, unknown_topic)
