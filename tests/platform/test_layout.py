"""layout.py, which ./run lint runs, reports each kind of violation."""

import pytest
from layout import check_source


@pytest.mark.parametrize(
    "path, line",
    [
        ("proto/handshake/noise.c", '#include "server/base/log.h"'),
        ("loadtest/run.c", '#include "../server/config/snapshot.h"'),
        ("server/session/emit.c", '#include "server/routing/route.h"'),
        ("server/base/log.c", '#include "server/node/node.h"'),
        ("server/routing/route.c", '#include "server/transport/tcp.h"'),
        ("server/cluster/transport/peers.c", '#include "server/routing/queue/worker_queue.h"'),
        ("server/admin/http.c", '#include "server/worker/worker.h"'),
        ("server/unlisted/file.c", '#include "server/base/log.h"'),
        ("proto/wire/mail.c", '#include "proto/identity/credential.h"'),
        ("client/lib/reliability/series.c", '#include "client/lib/topics/publications.h"'),
        ("server/store/engine/lmdb/lmdb.c", '#include "server/store/mail/mailbox.h"'),
        ("server/routing/store/mail_requests.c", '#include "server/routing/pubsub/topics.h"'),
        ("server/cluster/transport/peers.c", '#include "server/cluster/sync/claims.h"'),
        ("server/routing/route.c", "if (link->tcp)"),
        ("server/routing/route.c", "if (link_is_tcp(link))"),
        ("server/routing/route.c", "seal_flush(sessions);"),
        ("server/session/rekey.c", "pthread_rwlock_wrlock(&registry->lock);"),
        ("server/cluster/sync/lookup.c", "return NOTICE_OFFLINE;"),
    ],
)
def test_layout_violation_is_reported_with_path_and_line(path, line):
    (error,) = check_source(path, f"\n{line}\n")
    assert error.startswith(f"{path}:2: ")


def test_valid_lines_report_no_errors():
    text = '#include <sys/queue.h>\n#include "proto/wire/frame.h"\n#include "server/routing/remote.h"\n'
    assert list(check_source("server/cluster/cluster.c", text + "if (notice == NOTICE_OFFLINE)\n")) == []
