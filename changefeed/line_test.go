package changefeed

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	users   = []tableName{{"public", "users"}}
	anyUser = line{kind: rewriting, tables: users}
	one     = field{column: "id", text: "1"}
)

var lines = map[string]line{
	"BEGIN 4294967295": {kind: beginning, xid: 1<<32 - 1},
	"COMMIT 731":       {kind: committing, xid: 731},
	"message: transactional: 1 prefix: p, sz: 10 content:\nCOMMIT 7\x00": {kind: userMessage},

	`table "A.b"."say ""x"": ": INSERT: id[bigint]:1 "a b"[character varying[]]:'{x}' t[s."odd]:"[]]:'it''s` + "\n" + `\' n[text]:'null'`: {
		kind: inserting, tables: []tableName{{"A.b", `say "x": `}},
		after: tuple{one, {column: "a b", text: "{x}"}, {column: "t", text: "it's\n\\"}, {column: "n", text: "null"}},
	},
	`table public.users: UPDATE: a[real]:-Infinity b[numeric]:NaN c[double precision]:1e+20 d[bit]:B'01' e[boolean]:true f[text]:''`: {
		kind: updating, tables: users, after: tuple{
			{column: "a", text: "-Infinity"}, {column: "b", text: "NaN"}, {column: "c", text: "1e+20"},
			{column: "d", text: "01"}, {column: "e", text: "true"}, {column: "f"},
		},
	},
	`table public.users: UPDATE: old-key: id[bigint]:1 new-tuple: id[bigint]:null bio[text]:unchanged-toast-datum`: {
		kind: updating, tables: users, hasBefore: true,
		before: tuple{one}, after: tuple{{column: "id", null: true}, {column: "bio", unchanged: true}},
	},
	`table public.users: UPDATE: old-key: new-tuple: id[bigint]:1`: {kind: updating, tables: users, hasBefore: true, after: tuple{one}},
	`table public.users: DELETE: id[bigint]:1`:                     {kind: deleting, tables: users, hasBefore: true, before: tuple{one}},
	`table public.users, s.t: TRUNCATE: restart_seqs cascade`:      {kind: rewriting, tables: []tableName{users[0], {"s", "t"}}},

	`table public.users: TRUNCATE: (no-flags)`:            anyUser,
	`table public.users: DELETE: (no-tuple-data)`:         anyUser,
	`table public.users: MERGE: id[bigint]:1`:             anyUser,
	`table public.users: INSERT: id[text]:'open''`:        anyUser,
	`table public.users: INSERT: id[text]:nullable`:       anyUser,
	`table public.users: INSERT: id[bigint:1`:             anyUser,
	`table public.users: INSERT: id[bigint]:1 new-tuple:`: anyUser,
	`table public.users: UPDATE: old-key: id[bigint]:1`:   anyUser,
	`table public.users, "open: TRUNCATE: (no-flags)`:     {},
	`table users: DELETE: id[bigint]:1`:                   {},
	`COMMIT PREPARED 'x', txid 7`:                         {},
	`BEGIN 4294967296`:                                    {},
	``:                                                    {},
}

func TestParseLine(t *testing.T) {
	for text, want := range lines {
		assert.Equal(t, want, parseLine(text), text)
	}
}

// FuzzParseLine reads any text as a line, and then as every name and value in one.
func FuzzParseLine(f *testing.F) {
	for text := range lines {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		got := parseLine(text)
		require.Equal(t, got.kind >= inserting, len(got.tables) > 0)

		name, value := `"`+strings.ReplaceAll(text, `"`, `""`)+`"`, `'`+strings.ReplaceAll(text, `'`, `''`)+`'`
		row := tuple{{column: text, text: text}}
		require.Equal(t,
			line{kind: updating, tables: []tableName{{text, text}}, before: row, after: row, hasBefore: true},
			parseLine(fmt.Sprintf(`table %[1]s.%[1]s: UPDATE: old-key: %[1]s[%[1]s]:%[2]s new-tuple: %[1]s[%[1]s[]]:%[2]s`, name, value)))
	})
}
