package sqlscan

// An Event is a set of ways to write to a table. The bits are those of
// pg_trigger.tgtype.
type Event uint8

// The events.
const (
	Insert Event = 4 << iota
	Delete
	Update
	Truncate
	Refresh Event = 1

	AnyRowEvent = Insert | Delete | Update
)

// A Write is one target of a statement.
type Write struct {
	Relation
	Events  Event
	Columns []string // what an update assigns; nil if that is not known
	Cascade bool     // TRUNCATE ... CASCADE
}

// readWrite reads the head of an INSERT, UPDATE, DELETE or MERGE at i.
func (u *Uses) readWrite(ts tokens, i int, at *level, outer bool) (end int, ok bool) {
	write := Write{Relation: Relation{Outer: outer}}
	switch {
	case ts.has(i, "insert", "into"):
		write.Events = Insert
		write.Name, end = ts.name(i + 2)
		if ts.at(end).is("as") {
			write.Alias, end = ts.alias(end)
		}
		*at = level{insert: len(u.Writes) + 1}
	case ts.has(i, "delete", "from"), ts.has(i, "merge", "into"):
		write.Events = Delete
		if ts[i].is("merge") {
			write.Events = AnyRowEvent
		}
		write.Name, end = ts.target(i + 2)
		write.Alias, end = ts.alias(end)
		*at = level{}
		if ts.at(end).is("using") {
			*at, end = level{inFrom: true, wantItem: true}, end+1
		}
	case ts.has(i-1, "do", "update", "set") && at.insert > 0:
		upsert := &u.Writes[at.insert-1]
		upsert.Events, upsert.Columns = Insert|Update, assigned(ts.from(i+2))
		return i + 2, true
	case ts.has(i-1, "then", "update", "set"): // within a MERGE
		at.inFrom = false
		return i + 2, true
	case ts[i].is("update") && !ts.at(i-1).is("for", "key") && (ts.at(i+1).isName() || ts.at(i+1).is("only")):
		write.Events = Update
		write.Name, end = ts.target(i + 1)
		if end = ts.skip(end, "*"); !ts.at(end).is("set") {
			write.Alias, end = ts.alias(end)
		}
		if !ts.at(end).is("set") {
			return 0, false // a column named update
		}
		end++
		write.Columns = assigned(ts.from(end))
		*at = level{}
	default:
		return 0, false
	}
	u.Writes = append(u.Writes, write)
	return end, true
}

// target reads name, ONLY name or ONLY (name).
func (ts tokens) target(i int) (Name, int) {
	i = ts.skip(i, "only")
	if ts.at(i).is("(") {
		name, _ := ts.name(i + 1)
		return name, ts.next(i)
	}
	return ts.name(i)
}

// assigned lists the columns of a SET list.
func assigned(ts tokens) (columns []string) {
	for i, t := range ts.outer() {
		switch {
		case t.is("where", "returning", ";"), t.is("from") && !ts.isDistinctFrom(i):
			return columns
		case t.is("update"): // stopping here keeps a run of them linear
			return nil
		case i > 0 && !ts[i-1].is(","):
		case t.is("("):
			for _, item := range ts.inside(i).list() {
				columns = append(columns, item.at(0).value)
			}
		default:
			columns = append(columns, t.value)
		}
	}
	return columns
}

// A Tail says where a statement takes more RETURNING columns.
type Tail struct {
	Offset    int  // just past its last token
	Returning bool // it has that clause already
}

// Tail reports whether the statement's only write is an INSERT, UPDATE or
// DELETE in no bracket.
func (s *Statement) Tail() (Tail, bool) {
	ts := s.tokens
	if s.Kind != Query || ts[0].is("select") || len(s.Writes) != 1 || !s.Writes[0].Outer || s.Writes[0].Events == AnyRowEvent {
		return Tail{}, false
	}
	return Tail{int(ts[len(ts)-1].end), ts.contains("returning")}, true
}
