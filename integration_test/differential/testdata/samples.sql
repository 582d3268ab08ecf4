CREATE TYPE mood AS ENUM ('sad', 'calm', 'glad');

-- A column of each type, with NULL, zero, ordinary and extreme values.
CREATE TABLE samples (
	id int PRIMARY KEY, flag bool, small int2, big int8, single float4, wide float8, exact numeric(30,4),
	words text, digits varchar(30), padded char(4), blob bytea, doc jsonb, token uuid, mood mood,
	instant timestamptz, clock timestamp, day date, span interval, list int[]);
INSERT INTO samples (id) VALUES (1);
INSERT INTO samples VALUES
	(2, false, 0, 0, 0, 0, 0, '', '0', '', '', 'null', '00000000-0000-0000-0000-000000000000', 'sad',
		'0001-01-01 00:00+00', '0001-01-01', '0001-01-01', '0', '{}'),
	(3, true, 1, 300, 1.5, 2, 12.5, 'héllo', '42', 'true', '\x3132', '{"a": 1}', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', 'calm',
		'2024-03-10 01:02:03.456789+05', '2024-03-10 01:02:03.456789', '2024-02-29', '1 day', '{1,NULL}'),
	(4, true, -32768, 9223372036854775807, 0.1, 0.1, 12345678901234567890123456.7891, '["x"]', '-1e40', '1', '\x00ff', '["y"]', NULL, 'glad',
		'infinity', '-infinity', '0044-03-15 BC', '-1 year', '{{1},{2}}'),
	(5, NULL, 200, -1, 'Infinity', 1e300, -0.0001, '2024-01-02', '0x1p-2', NULL, NULL, '7', NULL, NULL,
		'1883-01-01 00:00+00', '9999-12-31 23:59:59.999999', 'infinity', NULL, NULL);
