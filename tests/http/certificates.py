import ssl
import subprocess


def make_certificate(directory, name):
    """Write a self-signed certificate for the host `name` to `directory`. Return its path and its key's."""
    command = f"openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN={name}"
    subprocess.run([*command.split(), "-addext", f"subjectAltName=DNS:{name}"], cwd=directory, check=True)
    return directory / "cert.pem", directory / "key.pem"


def wrap_tls_client(connection, cert, name):
    return ssl.create_default_context(cafile=cert).wrap_socket(connection, server_hostname=name)
