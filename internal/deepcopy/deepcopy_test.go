package deepcopy

import (
	"encoding/json"
	"fmt"
	"math/big"
	"net"
	"reflect"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type (
	inner struct{ Tags []string }
	Extra struct{ Scores map[int][]float64 }
	date  time.Time
	row   struct {
		inner
		*Extra
		ID       int
		When     time.Time
		Times    []*time.Time
		Labels   map[string]string
		Grid     [2][]int
		Children []row
		Any      any
		Raw      json.RawMessage
		IP       net.IP
		Bytes    []byte
		Deep     **map[string]*inner
		Err      error
		Func     func() `json:"-"`
		private  *int   //nolint:unused // Only reflection looks at it.
	}
	// interned points to a value that its users compare by address.
	interned struct{ Unit *string }
)

func (*interned) UnmarshalText([]byte) error { return nil }

var rows = []string{
	`{}`,
	`{"Tags":[],"Scores":{},"Labels":{},"Any":[],"Bytes":"","Grid":[[],null],"Times":[null]}`,
	`{"Tags":["a","b","c"],"Scores":{"1":[1.5],"2":null},"ID":7,"When":"2020-01-02T03:04:05+05:30","Times":["2020-01-02T03:04:05Z"],
	"Labels":{"a":"b"},"Grid":[[1],[2,3]],"Children":[{"Tags":["d"],"Children":[{"Any":1}]}],"Any":{"a":[1,"b",null,{"c":[true]}],"d":{}},
	"Raw":{"a": 1},"IP":"10.0.0.1","Bytes":"YWJj","Deep":{"a":{"Tags":["e"]},"b":null}}`,
}

func decode[V any](t testing.TB, data string) *V {
	v := new(V)
	require.NoError(t, json.Unmarshal([]byte(data), v))
	return v
}

// wreck zeroes all that can be reached from v and changed.
func wreck(v reflect.Value) {
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		wreck(v.Elem())
	case reflect.Struct:
		for i := 0; v.Type() != timeType && i < v.NumField(); i++ {
			wreck(v.Field(i))
		}
	case reflect.Slice, reflect.Array, reflect.Map:
		for _, element := range v.Seq2() {
			wreck(element)
		}
		if v.Kind() == reflect.Map && !v.IsNil() {
			v.Clear()
			v.SetMapIndex(reflect.Zero(v.Type().Key()), reflect.Zero(v.Type().Elem()))
		}
	}
	if v.CanSet() {
		v.SetZero()
	}
}

func TestACopyIsWhatDecodingGivesAndSharesNothing(t *testing.T) {
	c := New[row](true)
	require.NotNil(t, c)
	for _, data := range rows {
		kept := decode[row](t, data)
		var callers sync.WaitGroup
		for range 2 {
			callers.Go(func() {
				var got row
				c.Copy(&got, kept)
				assert.Equal(t, decode[row](t, data), &got)
				wreck(reflect.ValueOf(&got))
			})
		}
		callers.Wait()
		assert.Equal(t, decode[row](t, data), kept)
	}
}

func TestAppendingToACopyOfAnEmptySliceLeavesTheOriginal(t *testing.T) {
	kept := make([]int, 0, 1)
	var got []int
	New[[]int](true).Copy(&got, &kept)
	assert.Equal(t, []int{1}, append(got, 1))
	assert.Equal(t, []int{0}, kept[:1])
}

func TestOnlyTypesThatAreKnownHaveACopier(t *testing.T) {
	type flat struct {
		id   [16]byte //nolint:unused // Only reflection looks at it.
		Name string
		When time.Time
		Day  date
	}
	assert.NotNil(t, New[flat](false))
	assert.NotNil(t, New[*flat](true))
	assert.Nil(t, New[*flat](false), "a codec of the user's may return one pointer to all")
	assert.Nil(t, New[[]byte](false))
	assert.Nil(t, New[any](false))
	assert.Nil(t, New[[]interned](true))
	assert.Nil(t, New[struct{ interned }](true))
	assert.Nil(t, New[map[interned]int](true))
	assert.Nil(t, New[struct{ N *big.Int }](true))
}

func liveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // The second empties the pools.
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestSizeIsCloseToTheHeapThatAValueTakes(t *testing.T) {
	labels := func(n int) string {
		var members []string
		for i := range n {
			members = append(members, fmt.Sprintf(`"key%d":"value"`, i))
		}
		return "{" + strings.Join(members, ",") + "}"
	}
	c := New[row](true)
	for _, data := range []string{
		rows[1], rows[2], `{"Labels":` + labels(9) + `}`, `{"Labels":` + labels(113) + `}`, `{"Any":` + labels(100) + `}`,
		`{"Children":[{}` + strings.Repeat(",{}", 20) + `]}`, `{"Any":[{}` + strings.Repeat(`,{"a":1},[]`, 20) + `]}`,
	} {
		values := make([]row, 300)
		decode[row](t, data)
		before := liveHeap()
		for i := range values {
			values[i] = *decode[row](t, data)
		}
		taken := float64(liveHeap()-before) / float64(len(values))
		ratio := float64(c.Size(&values[0])) / taken
		assert.True(t, ratio > 0.95 && ratio < 2.2, "Size is %.2f of the heap for %.60s", ratio, data)
	}
	assert.Zero(t, c.Size(&row{When: time.Now()}))
}
