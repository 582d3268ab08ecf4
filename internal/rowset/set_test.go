package rowset

import (
	"database/sql/driver"
	"errors"
	"io"
	"math"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// table is a Source with one column.
type table struct {
	values []driver.Value
	end    error
}

func (*table) Columns() []Column {
	return []Column{{Name: "v", DatabaseType: "ANY", ScanType: reflect.TypeFor[any](), Length: math.MaxInt64, HasLength: true}}
}

func (*table) Close() error { return nil }

func (t *table) Next(row []driver.Value) error {
	if len(t.values) == 0 {
		return t.end
	}
	row[0], t.values = t.values[0], t.values[1:]
	return nil
}

func drain(source Source) (values []driver.Value, err error) {
	for row := make([]driver.Value, 1); ; values = append(values, row[0]) {
		if err := source.Next(row); err != nil {
			return values, err
		}
	}
}

var samples = []driver.Value{
	nil, true, false, int64(0), int64(math.MinInt64), int64(math.MaxInt64), 0.1, math.Inf(-1), "", "é\x00", []byte{}, []byte{0xff},
	time.Unix(-1, 999_999_000), time.Time{}, time.Unix(1<<40, 0).UTC(),
	time.Unix(7, 0).In(time.FixedZone("", -12_600)), time.Unix(7, 0).In(time.FixedZone("named", 3600)),
}

func TestValuesComeBackExactly(t *testing.T) {
	set, rest := Read(&table{samples, io.EOF}, 1<<10, nil)
	require.Nil(t, rest)
	decoded, ok := Decode(set.Append(nil), nil)
	require.True(t, ok)
	require.Equal(t, set.Header.Columns, decoded.Header.Columns)
	values, err := drain(decoded.Replay(nil))
	require.ErrorIs(t, err, io.EOF)
	require.True(t, reflect.DeepEqual(samples, values), "%#v", values)
}

func TestWhatDoesNotFitStreamsOn(t *testing.T) {
	broken := errors.Join(errors.New("the connection broke"), io.EOF)
	for limit := range 150 {
		for _, source := range []table{{samples, broken}, {append(slices.Clone(samples), int32(7), nil), io.EOF}} {
			want := source
			set, rest := Read(&source, limit, nil)
			require.NotNil(t, rest)
			require.LessOrEqual(t, set.Size(), limit)
			values, err := drain(set.Replay(rest))
			require.Equal(t, want.values, values)
			require.Equal(t, want.end, err)
		}
	}
}

func FuzzDecode(f *testing.F) {
	set, _ := Read(&table{samples, io.EOF}, 1<<10, nil)
	f.Add(set.Append(nil))
	f.Fuzz(func(t *testing.T, encoded []byte) {
		if set, ok := Decode(encoded, nil); ok {
			size := 0
			for row := range set.Each() {
				size += row.Size()
			}
			require.Equal(t, set.Size(), size)
		}
	})
}
