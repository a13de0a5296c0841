package exactjson_test

import (
	"encoding/json"
	"fmt"
	"math"
	"math/big"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/exactjson"
)

func codecOf[V any](t testing.TB) exactjson.Codec[V] {
	t.Helper()
	c, err := exactjson.New[V]()
	require.NoError(t, err)
	return c
}

func refusal[V any]() error {
	_, err := exactjson.New[V]()
	return err
}

type (
	base  struct{ ID int }
	Other struct{ ID int }
	Chain struct{ *Chain }
	tree  struct {
		Name     string
		Children []*tree `json:",omitempty"`
	}

	// cents has unexported state, and both methods on its pointer.
	cents struct{ n int }
	// writeOnly has unexported state that nothing decodes.
	writeOnly struct{ n int }
	// decorated adds a field, but only where it has an address.
	decorated struct{ A int }
	// redacted loses its text.
	redacted string
	// boxed holds anything behind methods.
	boxed struct{ v any }
)

func (c *cents) MarshalJSON() ([]byte, error)    { return json.Marshal(c.n) }
func (c *cents) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, &c.n) }
func (w writeOnly) MarshalJSON() ([]byte, error) { return json.Marshal(w.n) }
func (*decorated) MarshalJSON() ([]byte, error)  { return []byte(`"decorated"`), nil }
func (redacted) MarshalText() ([]byte, error)    { return []byte("***"), nil }
func (b boxed) MarshalJSON() ([]byte, error)     { return json.Marshal(b.v) }
func (b *boxed) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, &b.v) }

func TestNewNamesAFieldThatJSONWouldDrop(t *testing.T) {
	type secretive struct{ balance int } //nolint:unused // only reflection looks at it
	for field, err := range map[string]error{
		"balance": refusal[map[string][]*[2]struct{ Inner secretive }](),
		"mu":      refusal[struct{ mu sync.Mutex }](),
		"n":       refusal[writeOnly](),
		"base":    refusal[struct{ *base }](),
		"Chain":   refusal[Chain](),
		"ID": refusal[struct {
			base
			Other
		}](),
		"Key": refusal[struct {
			base
			Key int `json:"ID"`
		}](),
	} {
		assert.ErrorContains(t, err, "field "+field+" of ")
	}
	assert.NoError(t, refusal[struct {
		base
		_       int
		marker  struct{}
		skipped int `json:"-"`
		Tree    tree
		Price   cents
		When    *time.Time
	}]())
}

// same checks that v is stored as encoding/json has always stored it.
func same[V any](t *testing.T, v V) {
	t.Helper()
	want, err := json.Marshal(v)
	require.NoError(t, err)
	c := codecOf[V](t)
	got, err := c.Marshal(v)
	require.NoError(t, err, "%T", v)
	assert.Equal(t, string(want), string(got))
	_, err = c.Unmarshal(got)
	assert.NoError(t, err)
}

func TestOrdinaryValuesKeepTheirBytes(t *testing.T) {
	same(t, time.Now())
	same(t, map[string]*time.Time{"zoned": new(time.Now().In(time.FixedZone("", -3600))), "none": nil})
	same(t, struct {
		A, B []int
		C    []int          `json:",omitempty"`
		D    map[int]string `json:",omitempty"`
		E    int64          `json:"e,string"`
		F    string         `json:"-"`
		G    string         `json:"-,"` //nolint:staticcheck // the odd tag is what is tested
		H    string         `json:"<h>"`
		I    string         `json:"in\\valid"` //nolint:staticcheck // the odd tag is what is tested
		*Other
	}{B: []int{}, C: []int{}, D: map[int]string{}, E: math.MaxInt64, F: "left out"})
	same(t, "a real \ufffd, and \\ufffd spelt out")
	same(t, []byte("caf\xe9"))
	same(t, map[string]any{"a": 1, "b": []any{uint8(2), 1 << 53, float32(0.1), 0.1, "x", true, nil}, "c": []any(nil), "d": time.Second})
	same(t, []json.RawMessage{json.RawMessage(`{ "a": "<", "n": 9007199254740993 }`), nil})
	same(t, tree{"root", []*tree{{Name: "leaf"}, nil}})
	same(t, struct {
		N  *big.Int
		IP net.IP
		A  netip.Addr
		B  boxed
	}{new(big.Int).Lsh(big.NewInt(1), 100), net.IP{127, 0, 0, 1}, netip.IPv6Loopback(), boxed{5}})
	same(t, struct{ D decorated }{decorated{1}})
}

func TestMethodsOnAFieldsPointerAreUsed(t *testing.T) {
	type order struct {
		Price cents
		Count big.Int
	}
	c, v := codecOf[order](t), order{cents{100}, *big.NewInt(7)}
	data, err := c.Marshal(v)
	require.NoError(t, err)
	assert.JSONEq(t, `{"Price":100,"Count":7}`, string(data))
	back, err := c.Unmarshal(data)
	require.NoError(t, err)
	assert.Equal(t, v, back)
}

func refused[V any](t *testing.T, v V, why string) {
	t.Helper()
	_, err := codecOf[V](t).Marshal(v)
	require.ErrorContains(t, err, why)
	assert.NotContains(t, err.Error(), "caf")
	assert.NotContains(t, err.Error(), "900719925474099")
}

func TestAValueThatWouldComeBackAlteredIsRefused(t *testing.T) {
	refused(t, "caf\xe9", "UTF-8")
	refused(t, []struct{ Name string }{{"caf\xe9"}}, "field Name")
	refused(t, map[string]int{"caf\xe9": 1}, "key of a map")
	refused(t, struct {
		S string `json:",string"`
	}{"caf\xe9"}, "UTF-8")
	refused[any](t, 9007199254740993, "rounded")
	refused(t, map[string]any{"café": []any{uint64(math.MaxUint64)}}, "rounded")
	refused[any](t, -1<<60, "rounded")
	refused[any](t, base{1}, "another type")
	refused[any](t, []byte("café"), "another type")
	refused[any](t, time.Now(), "another type")
	refused(t, struct{ Err error }{net.ErrClosed}, "does not decode")
	refused(t, new([]int), "another value")
	refused(t, map[string]cents{"a": {1}}, "does not decode") // a map's values have no address
	refused(t, redacted("café"), "would change")
	refused(t, boxed{9007199254740993}, "another value")
	refused(t, boxed{"caf\xe9"}, "another value")
	refused(t, time.Date(1900, 1, 1, 0, 0, 0, 0, time.FixedZone("", 1172)), "another value") // the offset loses its seconds
	refused(t, struct {
		time.Time // its MarshalJSON becomes the struct's
		Name      string
	}{time.Now(), "café"}, "field Name")
}

type (
	address struct {
		City string `json:"city"`
		Zip  string `json:"zip,omitempty"`
	}
	user struct {
		base
		Name  string               `json:"name"`
		Home  *address             `json:"home"`
		Past  map[string][]address `json:"past,omitempty"`
		Extra any                  `json:"extra,omitempty"`
	}
)

var entries = map[string]bool{ // whether each is taken for a rename
	`{"ID":1,"name":"a","home":{"city":"c"}}`:                            false,
	`{"ID":1,"home":null}`:                                               false, // name was added
	`{"ID":1,"age":3,"name":"a","home":null,"past":{},"extra":1}`:        false, // age was dropped
	`{"ID":1,"name":"a","home":{"city":"c","zip":"z","x":[{}]}}`:         false,
	` { "home" : null , "NAME" : "\"\\" , "\u0049D" : 1 } `:              false,
	`{"ID":1,"name":"a","home":null,"extra":{"anything":[1,{"b":"}"}]}}`: false,
	`null`: false,

	`{"ID":1,"title":"a","home":null,"past":{},"extra":1}`:         true,
	`{"Id2":1,"name":"a","home":null,"past":{},"extra":1}`:         true,
	`{"ID":1,"name":"a","home":{"town":"c","zip":"z"}}`:            true,
	`{"ID":1,"name":"a","home":{"city":"c","postcode":"z"}}`:       true,
	`{"ID":1,"name":"a","home":null,"past":{"k":[{"town":""}]}}`:   true,
	`{"ID":1,"name":"a","city":"c","home":{},"past":{},"extra":1}`: true, // city has moved
}

func TestARenamedFieldDoesNotDecode(t *testing.T) {
	c := codecOf[user](t)
	for data, renamed := range entries {
		if _, err := c.Unmarshal([]byte(data)); renamed {
			assert.ErrorContains(t, err, "rename", data)
		} else {
			assert.NoError(t, err, data)
		}
	}
}

// FuzzUnmarshal checks the reader of field names: it survives whatever decodes, spacing
// does not sway it, and it never refuses what Marshal writes.
func FuzzUnmarshal(f *testing.F) {
	for data := range entries {
		f.Add([]byte(data))
	}
	c := codecOf[[]user](f)
	f.Fuzz(func(t *testing.T, data []byte) {
		data = fmt.Appendf(nil, "[%s]", data)
		v, err := c.Unmarshal(data)
		if spaced, indentErr := json.MarshalIndent(json.RawMessage(data), "", "\t"); indentErr == nil {
			_, again := c.Unmarshal(spaced)
			require.Equal(t, err == nil, again == nil)
		}
		if err == nil {
			_, err = c.Marshal(v)
			require.NoError(t, err)
		}
	})
}

func BenchmarkUnmarshal(b *testing.B) {
	data, c := []byte(`{"ID":123456,"name":"Ada Lovelace","home":{"city":"London","zip":"SW1Y 4JH"}}`), codecOf[user](b)
	b.Run("checked", func(b *testing.B) {
		for b.Loop() {
			_, _ = c.Unmarshal(data)
		}
	})
	b.Run("encoding/json", func(b *testing.B) {
		for b.Loop() {
			var v user
			_ = json.Unmarshal(data, &v)
		}
	})
}
