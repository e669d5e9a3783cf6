"""A DNS server on loopback that stands in for a headless Service."""

import contextlib
import socket
import socketserver
import struct
import threading

_HEADER_BYTES = 12
_TYPE_A = 1


class _Answer(socketserver.BaseRequestHandler):
    """Answers a question for any name's IPv4 addresses with `server.hosts`, others with none."""

    def handle(self):
        query, sock = self.request
        name_end = query.index(b"\0", _HEADER_BYTES) + 1
        (kind,) = struct.unpack_from("!H", query, name_end)
        hosts = list(self.server.hosts) if kind == _TYPE_A else []
        # Flags: an authoritative reply without an error.
        header = query[:2] + struct.pack("!5H", 0x8580, 1, len(hosts), 0, 0)
        # The question's name, by its offset; class IN; not to be cached; four bytes of address.
        record = struct.pack("!3HIH", 0xC000 | _HEADER_BYTES, _TYPE_A, 1, 0, 4)
        answers = b"".join(record + socket.inet_aton(host) for host in hosts)
        sock.sendto(header + query[_HEADER_BYTES : name_end + 4] + answers, self.client_address)


@contextlib.contextmanager
def name_server(hosts):
    """Yields its own address. It follows changes to the list `hosts`."""
    with socketserver.UDPServer(("127.0.0.1", 0), _Answer) as server:
        server.hosts = hosts
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield "{}:{}".format(*server.server_address)
        finally:
            server.shutdown()
            thread.join()
