"""A test web server that runs in a guest. It serves one client at a time, and starts quickly."""

import binascii
import hashlib
import socket
import struct
import sys
import time
from io import BufferedReader

PARTIAL_CHUNKED_RESPONSE = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n"


def send_response(client: socket.socket, body_chunks: list[bytes]) -> None:
    """Send a 200 response whose body is the concatenation of `body_chunks`."""
    client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % sum(map(len, body_chunks)))
    for chunk in body_chunks:
        client.sendall(chunk)


def echo_websocket(client: socket.socket, reader: BufferedReader, websocket_key: bytes) -> None:
    """Complete a WebSocket handshake, and echo frames of up to 125 bytes until a close frame."""
    digest = hashlib.sha1(websocket_key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest()
    client.sendall(
        b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Accept: %s\r\n\r\n" % binascii.b2a_base64(digest, newline=False)
    )
    while header := reader.read(6):
        masked_payload = reader.read(header[1] & 127)
        data = bytes(byte ^ header[2 + index % 4] for index, byte in enumerate(masked_payload))
        client.sendall(bytes([header[0], len(data)]) + data)
        if header[0] & 15 == 8:
            return


def handle_request(client: socket.socket, reader: BufferedReader) -> None:
    """Serve one request. The response to an unknown path contains the request's head."""
    head_lines = list(iter(lambda: reader.readline().rstrip(), b""))
    path = head_lines[0].split()[1]
    headers = dict(line.split(b": ", 1) for line in head_lines[1:])
    if websocket_key := headers.get(b"Sec-WebSocket-Key"):
        echo_websocket(client, reader, websocket_key)
    elif path == b"/echo":
        send_response(client, [reader.read(int(headers[b"Content-Length"]))])
    elif path == b"/discard":
        for _ in range(int(headers[b"Content-Length"]) >> 16):
            reader.read(1 << 16)
        send_response(client, [])
    elif path.startswith(b"/mebibytes/"):
        send_response(client, [bytes(range(256)) * 4096] * int(path.split(b"/")[2]))
    elif path == b"/reset":  # Reset the connection in the middle of the body.
        client.sendall(b"HTTP/1.0 200 OK\r\n\r\nthe beginning")
        time.sleep(0.2)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    elif path == b"/unterminated":
        # Omit the final chunk, and create a file when the client disconnects.
        client.sendall(PARTIAL_CHUNKED_RESPONSE)
        reader.read()
        open("disconnected", "w").close()
    else:
        send_response(client, [b"\r\n".join(head_lines)])


if __name__ == "__main__":
    family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
    listener = socket.create_server((sys.argv[1].encode(), 8000), family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print("ready", flush=True)
    while True:
        with listener.accept()[0] as client, client.makefile("rb") as reader:
            try:
                handle_request(client, reader)
            except OSError as error:
                print(error)
