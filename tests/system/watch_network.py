"""Runs a command, and prints as JSON every socket address and process that it or its descendants had."""

import json
import subprocess
import sys
import time
from contextlib import suppress

import psutil

listening, peers, processes = set(), set(), {}
with subprocess.Popen(sys.argv[1:], stdout=sys.stderr) as command:
    while command.poll() is None:
        with suppress(psutil.Error):
            for process in psutil.Process().children(recursive=True):
                processes[process] = " ".join(process.cmdline()) or processes.get(process, "")
        pids = {process.pid for process in processes}
        for socket in (socket for socket in psutil.net_connections("inet") if socket.pid in pids):
            if socket.raddr:
                peers.add(socket.raddr.ip)
            elif socket.laddr:
                listening.add(socket.laddr.ip)
        time.sleep(0.1)
left = [processes[p] for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
sent = {name: card.packets_sent for name, card in psutil.net_io_counters(pernic=True).items()}
seen = {"listening": listening, "peers": peers, "processes": processes.values(), "left": left}
print(json.dumps({name: list(values) for name, values in seen.items()} | {"sent": sent, "status": command.returncode}))
