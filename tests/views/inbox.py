"""HTTP servers on this machine that stand in for notification services."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import processes

SECRET = 'hunter2-s3cret'


class Inbox(contextlib.AbstractContextManager):
    """Keeps what it gets. It answers with ``status``, and if it ``hangs``, only when released."""

    def __init__(self, status=200, hangs=False):
        self.messages, self.released = [], threading.Event()
        inbox = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers['Content-Length']))
                inbox.messages.append(json.loads(body))
                if hangs:
                    inbox.released.wait()
                with contextlib.suppress(OSError):
                    self.send_response(status)
                    self.end_headers()
                    self.wfile.write(self.path.encode())  # an error page may quote the secret

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(('127.0.0.1', 0), Handler)
        self.url = f'json://user:{SECRET}@127.0.0.1:{self._server.server_port}/{SECRET}?rto=3600'
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.released.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def news(self):
        """The titles, without the job's and the node's names."""
        return [m['title'].partition(' on ')[2].partition(' ')[2] for m in self.messages]

    def wait_for(self, news):
        processes.wait_until(lambda: news in self.news, f'the service got {news!r}')
        return self.messages[self.news.index(news)]['message']


def variables(*urls):
    return {'MMDDP_GUARD_NOTIFY': ' '.join(urls), 'no_proxy': '127.0.0.1'}
