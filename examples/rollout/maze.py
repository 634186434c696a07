"""The environment, which runs inside the sandbox. A POST is an action, and the reply is what the agent sees.

Its state is in two places, like most programs': the path in memory, and a journal on disk.
"""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

# The hall looks best, and leads nowhere.
DOORS = {
    "gate": {"left": "hall", "right": "stairs"},
    "hall": {"left": "pit", "right": "pit"},
    "stairs": {"left": "pit", "right": "treasure"},
}
REWARDS = {"gate": 0, "hall": 2, "stairs": 1, "pit": -1, "treasure": 10}

journal = Path("journal")
path = ["gate"]


class Maze(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        room = path[-1]
        seen = {"path": path, "reward": REWARDS[room], "actions": list(DOORS.get(room, {})), "won": room == "treasure"}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(seen).encode())

    def do_POST(self) -> None:
        action = self.rfile.read(int(self.headers["Content-Length"])).decode()
        path.append(DOORS[path[-1]][action])
        with journal.open("a") as file:
            print(path[-1], file=file)
        self.do_GET()


if __name__ == "__main__":
    journal.write_text("gate\n")
    HTTPServer(("127.0.0.1", 8080), Maze).serve_forever()
