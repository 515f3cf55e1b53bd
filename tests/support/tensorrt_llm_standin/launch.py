"""`launch.py SOCKET SCRIPT ARGS...` acts as `python SCRIPT ARGS...`, but the fork server runs it."""

import marshal
import os
import socket
import sys

with socket.socket(socket.AF_UNIX) as server:
    server.connect(sys.argv[1])
    socket.send_fds(server, [b"."], [0, 1, 2])
    server.sendall(marshal.dumps((sys.argv[2:], os.getcwd(), dict(os.environ))))
    status = int(server.recv(16) or 1)
if status < 0:
    os.kill(os.getpid(), -status)
os._exit(status)
