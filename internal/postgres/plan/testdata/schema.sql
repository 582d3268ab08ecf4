CREATE EXTENSION citext;
CREATE EXTENSION "uuid-ossp";
CREATE EXTENSION pg_trgm;
CREATE TYPE mood AS ENUM ('sad', 'glad');
CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);

CREATE TABLE companies (id bigserial PRIMARY KEY, name text, code text UNIQUE);
CREATE TABLE users (
	id bigserial PRIMARY KEY, email text UNIQUE, name varchar(50), age int, active bool, price numeric(10,2),
	company_id bigint REFERENCES companies ON DELETE SET NULL, updated_at timestamptz, deleted_at timestamptz, tags text[]);
CREATE INDEX ON users (deleted_at);
CREATE TABLE orders (id bigserial PRIMARY KEY, user_id bigint REFERENCES users ON DELETE CASCADE, total int);
CREATE TABLE items (id bigserial PRIMARY KEY, order_id bigint REFERENCES orders ON DELETE CASCADE);
CREATE TABLE offices (id int PRIMARY KEY, code text REFERENCES companies (code) ON UPDATE CASCADE);
CREATE TABLE members (user_id int, team_id int, role text, PRIMARY KEY (user_id, team_id));
CREATE TABLE nodes (id int PRIMARY KEY, parent_id int REFERENCES nodes ON DELETE CASCADE);
CREATE TABLE kinds (
	small int2 UNIQUE, token uuid UNIQUE DEFAULT uuid_generate_v4(), mood mood UNIQUE, padded char(5) UNIQUE,
	folded citext UNIQUE, loose text COLLATE caseless UNIQUE, amount numeric UNIQUE);
CREATE TABLE "Odd ""Name" ("I d" int PRIMARY KEY, "select" text UNIQUE);
CREATE TABLE domains (id int PRIMARY KEY, columns text);
CREATE TABLE audit (id bigserial PRIMARY KEY, what text);
CREATE TABLE heap (what text);
CREATE TABLE epoch (id int PRIMARY KEY);

CREATE TABLE events (id int, day int, PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
CREATE TABLE events_1 PARTITION OF events FOR VALUES FROM (0) TO (100);
CREATE TABLE events_2 PARTITION OF events FOR VALUES FROM (100) TO (200);
CREATE TABLE cars (id int PRIMARY KEY);
CREATE TABLE boats (id int PRIMARY KEY);
CREATE TABLE amphibians () INHERITS (cars, boats);

CREATE SCHEMA a;
CREATE SCHEMA b;
CREATE TABLE a.notes (id int PRIMARY KEY, owner int UNIQUE);
CREATE TABLE b.notes (id int PRIMARY KEY, author int REFERENCES users);
CREATE TABLE b.hidden (id int PRIMARY KEY);

CREATE FOREIGN DATA WRAPPER nowhere;
CREATE SERVER far FOREIGN DATA WRAPPER nowhere;
CREATE FOREIGN TABLE remote (id int) SERVER far;

CREATE TABLE secrets (id int PRIMARY KEY, team_id int, owner text);
ALTER TABLE secrets ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON secrets USING (owner = current_user
	OR team_id IN (SELECT team_id FROM members WHERE user_id = current_setting('app.user')::int));

CREATE FUNCTION double(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1 * 2';
CREATE FUNCTION triple(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1 * 3';
CREATE FUNCTION spent(bigint) RETURNS bigint STABLE LANGUAGE sql AS 'SELECT sum(total) FROM orders WHERE user_id = $1';
CREATE FUNCTION log(what text) RETURNS int LANGUAGE plpgsql AS $$
	DECLARE n numeric(10, 2);
	BEGIN INSERT INTO audit (what) VALUES (what) RETURNING id INTO n; RETURN n; END $$;
CREATE FUNCTION note(text) RETURNS int LANGUAGE sql AS 'SELECT public.log($1)';
CREATE FUNCTION sly() RETURNS int STABLE LANGUAGE sql AS $$ SELECT note('sly') $$;
CREATE FUNCTION visit(users) RETURNS int LANGUAGE sql AS $$ SELECT note('visit') $$;
CREATE FUNCTION noisy_add(int, int) RETURNS int LANGUAGE sql AS $$ SELECT note('add') $$;
CREATE OPERATOR <+> (function = noisy_add, leftarg = int, rightarg = int);
CREATE AGGREGATE noisy_sum(int) (sfunc = noisy_add, stype = int);
CREATE DOMAIN noted AS int CHECK (note('check') > 0);
CREATE FUNCTION wipe(t text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE format('DELETE FROM %I', t); END $$;
CREATE FUNCTION run(t text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE t; END $$;
CREATE FUNCTION declared(t text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE t; END $$;
CREATE FUNCTION enter(t text) RETURNS text LANGUAGE sql AS $$ SELECT set_config('search_path', t, false) $$;
CREATE PROCEDURE purge() LANGUAGE plpgsql AS $$ BEGIN IF true THEN TRUNCATE audit; END IF; COMMIT; END $$;

CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$
	BEGIN IF NEW.id > 0 THEN NEW.updated_at = now(); END IF; RETURN NEW; END $$;
CREATE TRIGGER stamp BEFORE UPDATE ON users FOR EACH ROW EXECUTE FUNCTION stamp();
CREATE FUNCTION audited() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM note(TG_OP); RETURN NULL; END $$;
CREATE TRIGGER audited AFTER DELETE ON items FOR EACH STATEMENT EXECUTE FUNCTION audited();
CREATE TABLE posts (id int PRIMARY KEY, title text, slug text UNIQUE, size int GENERATED ALWAYS AS (length(title)) STORED UNIQUE);
CREATE FUNCTION slug() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.slug := lower(NEW.title); RETURN NEW; END $$;
CREATE TRIGGER slug BEFORE INSERT OR UPDATE ON posts FOR EACH ROW EXECUTE FUNCTION slug();
CREATE TABLE tickets (id int PRIMARY KEY DEFAULT note('ticket'));
CREATE TABLE ruled (id int PRIMARY KEY);
CREATE RULE copy AS ON INSERT TO ruled DO ALSO INSERT INTO heap VALUES ('ruled');

CREATE VIEW adults AS SELECT id, name, age FROM users WHERE age >= 18;
CREATE VIEW spenders AS SELECT a.id, date_trunc('day', o.total * interval '1h'), count(*) FROM adults a JOIN orders o ON o.user_id = a.id GROUP BY 1, 2;
CREATE VIEW recent AS SELECT * FROM users WHERE updated_at > now();
CREATE VIEW todays AS SELECT * FROM users WHERE updated_at > current_date;
CREATE VIEW nows AS SELECT * FROM users WHERE updated_at > 'now'::text::timestamptz;
CREATE VIEW mine AS SELECT * FROM users WHERE name = current_user;
CREATE VIEW sampled AS SELECT * FROM users TABLESAMPLE system (1);
CREATE VIEW locked AS SELECT * FROM users FOR UPDATE;
CREATE VIEW noisy AS SELECT note(name) FROM users;
CREATE VIEW sessions AS SELECT pid FROM pg_stat_activity;
CREATE MATERIALIZED VIEW totals AS SELECT user_id, sum(total), now() FROM orders GROUP BY 1;
CREATE UNIQUE INDEX ON totals (user_id);
