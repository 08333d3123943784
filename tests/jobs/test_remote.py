"""A TLS cluster and an S3 server, with no path on a disk that the driver and the worker share."""

import io
import zipfile
from datetime import UTC, datetime, timedelta

import dask
import pandas as pd
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from dsemiboost.storage import Location
from tests.jobs.support import read_predictions, run_cli, run_successfully
from tests.processes import Cluster
from tests.s3 import ACCESS_KEY, SECRET_KEY


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """Dask's TLS settings, for one self-signed certificate that every role uses."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=test")
    certificate = x509.CertificateBuilder(
        name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1)
    ).sign(key, hashes.SHA256())
    pem, file = serialization.Encoding.PEM, tmp_path_factory.mktemp("tls") / "all.pem"
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    file.write_bytes(private + certificate.public_bytes(pem))
    files = ("ca-file", "scheduler.cert", "worker.cert", "client.cert")
    return {f"distributed.comm.tls.{name}": str(file) for name in files}


@pytest.fixture(scope="module")
def secure_cluster(s3, tls, tmp_path_factory):
    env = {f"DASK_{k.upper().replace('.', '__').replace('-', '_')}": v for k, v in tls.items()}
    with Cluster(tmp_path_factory.mktemp("cluster"), "tls", env) as cluster:
        cluster.add_worker()
        yield cluster


@pytest.fixture
def remote_job(job, s3, bucket):
    text = job.read_text().replace('"out"', f'"s3://{bucket}/out[1]"')
    for name in ("rows.csv", "validation.csv"):
        s3.client.upload_file(str(job.with_name(name)), bucket, name)
        text = text.replace(name, f"s3://{bucket}/{name}")
    options = "".join(f'{name} = "{value}"\n' for name, value in s3.storage_options.items())
    remote = job.with_name("remote.toml")
    remote.write_text(f"{text}\n[storage_options]\n{options}")
    return remote


def test_input_store_and_output_on_s3(first_output, remote_job, bucket, tls, secure_cluster):
    root, scheduler = Location(f"s3://{bucket}"), ("--scheduler", secure_cluster.address)
    (root / "out1/keep.txt").write_bytes(b"keep")
    run = ("run", remote_job, *scheduler)
    with dask.config.set(tls):
        run_id = run_successfully("submit", *run[1:], "--set", "publish.report=true").out.strip()
        results = [run_successfully("status", run_id, *scheduler, "--wait")]
        report = (root / f"out[1]/runs/{run_id}/report.html").read_bytes()
        results += [
            run_successfully(*run, "--set", "publish.keep_runs=1"),
            run_successfully(*run),
            run_cli(*run, "--debug", "--set", "data.label=absent"),
        ]
    assert "Nothing changed" in results[2].out
    assert "Traceback" in results[3].err

    [directory] = (root / "out[1]/runs").list_children()
    assert (directory / "summary.json").read_json()["fit"]["similarity"]["reused"]
    actual = pd.read_parquet(io.BytesIO((directory / "predictions.parquet").read_bytes()))
    pd.testing.assert_frame_equal(actual, read_predictions(first_output), check_exact=True)

    written = {file.location: file.location.read_bytes() for file in root.list_files()}
    assert root / "out1/keep.txt" in written
    texts = [*written.values(), report, secure_cluster.log.read_bytes(), repr(results).encode()]
    for text in texts:  # grows as archives are opened
        if text.startswith(b"PK"):
            archive = zipfile.ZipFile(io.BytesIO(text))
            texts += map(archive.read, archive.namelist())
        assert ACCESS_KEY.encode() not in text
        assert SECRET_KEY.encode() not in text


def test_client_without_certificate_is_refused(job, secure_cluster):
    result = run_cli("run", job, "--scheduler", secure_cluster.address, "--timeout", 1)
    assert result.code == 4
    assert "TLS" in result.err
