"""Keys, endpoints and certificates."""

import json
import os
import subprocess

import pytest

import cleave
from support.object_store import faulty_proxy
from support.saving import counting_model


@pytest.fixture
def loads(store):
    """Whether a program that boto3 wrote comes back."""
    text = str(counting_model())
    url = store.put("model.txt", text.encode())
    return lambda: str(cleave.Program.load(url)) == text


@pytest.fixture
def key(store, monkeypatch, tmp_path):
    """Takes the key out of the environment, which then names the files `config` and `keys`."""
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    values = [os.environ[name] for name in names]
    for name in names:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    return values


def test_keys_come_from_a_profile(loads, key, tmp_path, monkeypatch):
    with pytest.raises(cleave.Error, match="no key was found, so set AWS_ACCESS_KEY_ID"):
        loads()
    (tmp_path / "keys").write_bytes(
        "[default]\r\naws_access_key_id = nobody\r\naws_secret_access_key = x\r\n\r\n[ work ]\r\n"
        "aws_access_key_id={}\r\n# aws_access_key_id = old\r\nAWS_SECRET_ACCESS_KEY = {}\r\n"
        "s3 =\r\n  aws_access_key_id = nested\r\n".format(*key).encode()
    )
    with pytest.raises(cleave.Error, match="InvalidAccessKeyId"):
        loads()
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert loads()
    monkeypatch.setenv("AWS_PROFILE", "play")
    with pytest.raises(cleave.Error, match="AWS_PROFILE is 'play'"):
        loads()


@pytest.mark.parametrize(("year", "calls"), [(2000, 2), (3000, 1)])
def test_a_command_gives_keys_until_they_expire(loads, key, tmp_path, year, calls):
    given = {"AccessKeyId": key[0], "SecretAccessKey": key[1]}
    (tmp_path / "given").write_text(json.dumps(given | {"Expiration": f"{year}-01-01T00:00:00Z"}))
    command = f"echo >> calls; cat '{tmp_path}/given'"
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {command}\n")
    assert loads() and loads()
    assert len((tmp_path / "calls").read_text()) == calls


@pytest.mark.parametrize(
    ("command", "complaint"),
    [("echo hunter2", "gave no JSON"), ("false hunter2", "failed"), ("sleep 60", "did not end")],
)
def test_a_command_that_gives_no_keys_is_told(
    loads, key, tmp_path, monkeypatch, command, complaint
):
    monkeypatch.setenv("CLEAVE_STORE_SECONDS", "1")
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {command}\n")
    with pytest.raises(cleave.Error, match=f"credential_process {complaint}") as failure:
        loads()
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("AWS_SECRET_ACCESS_KEY", "hunter2", "403 SignatureDoesNotMatch"),
        ("AWS_SECRET_ACCESS_KEY", "", "only one is set"),
        ("AWS_SESSION_TOKEN", "hunter2\nx: y", "control character"),
        ("AWS_ENDPOINT_URL_S3", "http://me:hunter2@{}", "with no user"),
        ("AWS_ENDPOINT_URL_S3", "{}", "must be like https://host"),
        ("AWS_REGION", "a:b", "not a region"),
        ("CLEAVE_STORE_SECONDS", "0", "more than 0"),
    ],
)
def test_a_wrong_setting_is_named_without_a_secret(loads, monkeypatch, name, value, complaint):
    monkeypatch.setenv(name, value.format(os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")))
    with pytest.raises(cleave.Error, match=complaint) as failure:
        loads()
    assert "hunter2" not in str(failure.value)


def test_an_error_does_not_repeat_the_session_token(loads, faults, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter2")
    faults.add("refused")
    with pytest.raises(cleave.Error, match=r"400 InvalidRequest \(planted\)$") as failure:
        loads()
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    ("path", "complaint"),
    [
        ("s3://", "starts with a bucket's name"),
        ("s3://me:hunter2@bucket/run", "starts with a bucket's name"),
        ("s3://bucket/../other", "leads out of its bucket"),
        ("s3://no-such-bucket/run", "NoSuchBucket"),
        ("gs://bucket/run", "knows no gs://"),
    ],
)
def test_a_wrong_path_is_refused(store, path, complaint):
    with pytest.raises(cleave.Error, match=complaint) as failure:
        cleave.Trainer(counting_model(), checkpoint_dir=path)
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.2"])
def test_a_certificate_must_be_trusted_and_for_that_host(loads, tmp_path, monkeypatch, address):
    subprocess.run(
        [
            *("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=store"),
            *("-addext", f"subjectAltName=IP:{address}", "-out", "cert", "-keyout", "key"),
        ],
        check=True,
        capture_output=True,
    )
    with faulty_proxy("cert", "key") as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{proxy.port}")
        with pytest.raises(cleave.Error, match="certificate problem"):
            loads()
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "cert"))
        if address == "127.0.0.1":
            assert loads()
        else:
            with pytest.raises(cleave.Error, match="subject name"):
                loads()
            assert proxy.requests() == []
