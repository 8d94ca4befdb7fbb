-- Schema version 1 as it was released. Never edit this file: a new version gets a folder of its own.
CREATE TABLE guard_inbox (
    consumer TEXT NOT NULL,
    id TEXT NOT NULL,
    received_at BIGINT NOT NULL,
    PRIMARY KEY (consumer, id)
);
CREATE INDEX guard_inbox_received ON guard_inbox (consumer, received_at);
CREATE TABLE guard_inbox_version (
    version INTEGER NOT NULL,
    PRIMARY KEY (version)
);
CREATE TABLE guard_outbox (
    position INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL,
    stream BIGINT NOT NULL,
    topic TEXT NOT NULL,
    "key" BLOB,
    value BLOB NOT NULL,
    headers TEXT NOT NULL,
    size INTEGER NOT NULL,
    created_at BIGINT NOT NULL,
    expires_at BIGINT,
    held_until BIGINT,
    failures INTEGER NOT NULL,
    reason TEXT,
    delivered_at BIGINT,
    dead_at BIGINT
);
CREATE INDEX guard_outbox_dead ON guard_outbox (dead_at) WHERE dead_at IS NOT NULL;
CREATE INDEX guard_outbox_delivered ON guard_outbox (delivered_at) WHERE delivered_at IS NOT NULL;
CREATE INDEX guard_outbox_held ON guard_outbox (stream) WHERE held_until IS NOT NULL;
CREATE INDEX guard_outbox_waiting ON guard_outbox (position) WHERE delivered_at IS NULL AND dead_at IS NULL;
CREATE TABLE guard_outbox_version (
    version INTEGER NOT NULL,
    PRIMARY KEY (version)
);
INSERT INTO guard_outbox (id, stream, topic, key, value, headers, size, failures, created_at, delivered_at)
    VALUES ('00000000-0000-4000-8000-000000000001', -6140988177820888319, 'stored-v1', X'6f2d31', X'64656c697665726564', '{}', 112, 0, 1760000000000001, 1760000000000005);
INSERT INTO guard_outbox (id, stream, topic, key, value, headers, size, failures, created_at, held_until, reason)
    VALUES ('00000000-0000-4000-8000-000000000002', -6140988177820888319, 'stored-v1', X'6f2d31', X'72657472696564', '{"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"}', 176, 3, 1760000000000002, 1760000000000009, 'Kafka did not answer in time');
INSERT INTO guard_outbox (id, stream, topic, key, value, headers, size, failures, created_at, expires_at)
    VALUES ('00000000-0000-4000-8000-000000000003', -6140988177820888319, 'stored-v1', X'6f2d31', X'77616974696e67', '{"n\u00e9": "\u00c3\u00bc", "raw": "\u0000\u00ff"}', 120, 0, 1760000000000003, 4102444800000000);
INSERT INTO guard_outbox (id, stream, topic, key, value, headers, size, failures, created_at)
    VALUES ('00000000-0000-4000-8000-000000000004', 4242, 'stored-v1', NULL, X'00ff', '{}', 102, 0, 1760000000000004);
INSERT INTO guard_outbox (id, stream, topic, key, value, headers, size, failures, created_at, expires_at)
    VALUES ('00000000-0000-4000-8000-000000000005', 5369471810848030345, 'stored-v1', X'6f2d32', X'6f766572647565', '{}', 110, 0, 1760000000000005, 1760000000000007);
INSERT INTO guard_outbox (id, stream, topic, key, value, headers, size, failures, created_at, dead_at, reason)
    VALUES ('00000000-0000-4000-8000-000000000006', 4313145235491561795, 'stored-v1', X'6f2d33', X'72656675736564', '{}', 110, 0, 1760000000000006, 1760000000000008, 'MSG_SIZE_TOO_LARGE: Broker: Message size too large');
INSERT INTO guard_outbox_version VALUES (1);
INSERT INTO guard_inbox_version VALUES (1);
INSERT INTO guard_inbox VALUES ('billing', '00000000-0000-4000-8000-000000000002', 1760000000000000);
