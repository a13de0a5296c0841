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

// entries has the field that each lacks, or "".
var entries = map[string]string{
	`{"ID":1,"name":"a","home":{"city":"c"}}`:                            "",
	`{"ID":1,"age":3,"name":"a","home":null,"past":{},"extra":1}`:        "", // age was dropped
	`{"ID":1,"age":3,"name":"a","home":null}`:                            "",
	`{"ID":1,"name":"a","home":{"city":"c","zip":"z","x":[{}]}}`:         "",
	`{"ID":1,"name":"a","home":{"city":"c","banned":true}}`:              "", // It would not fit zip.
	`{"ID":1,"name":"a","home":{"city":"c","county":""}}`:                "", // It would not fill zip.
	`{"ID":1,"name":"a","home":{"county":"x","city":"c"}}`:               "", // It is not in zip's place.
	` { "home" : null , "NAME" : "\"\\" , "\u0049D" : 1 } `:              "",
	`{"ID":1,"name":"a","home":null,"extra":{"anything":[1,{"b":"}"}]}}`: "",
	`null`: "",

	`{"ID":1,"home":null}`:                                         "Name",
	`{"ID":1,"ID":1,"home":null}`:                                  "Name",
	`{"ID":1,"name":"a"}`:                                          "Home",
	`{"name":"a","home":null}`:                                     "ID",
	`{"ID":1,"name":"a","home":{}}`:                                "City",
	`{"ID":1,"title":"a","home":null,"past":{},"extra":1}`:         "Name",
	`{"Id2":1,"name":"a","home":null,"past":{},"extra":1}`:         "ID",
	`{"ID":1,"name":"a","home":{"town":"c","zip":"z"}}`:            "City",
	`{"ID":1,"name":"a","home":{"city":"c","postcode":"z"}}`:       "Zip",
	`{"ID":1,"name":"a","home":null,"past":{"k":[{"town":""}]}}`:   "City",
	`{"ID":1,"name":"a","city":"c","home":{},"past":{},"extra":1}`: "City",
}

func lacks[V any](t *testing.T, data, field string) {
	t.Helper()
	if _, err := codecOf[V](t).Unmarshal([]byte(data)); field == "" {
		assert.NoError(t, err, data)
	} else {
		assert.ErrorContains(t, err, "lacks field "+field+",", data)
	}
}

// defaulted has a method that only decodes, so JSON writes its fields.
type defaulted struct{ A, B int }

func (d *defaulted) UnmarshalJSON(data []byte) error {
	type plain defaulted
	return json.Unmarshal(data, (*plain)(d))
}

func TestAnEntryThatLacksAFieldDoesNotDecode(t *testing.T) {
	for data, field := range entries {
		lacks[user](t, data, field)
	}
	type omitting struct {
		When time.Time `json:",omitempty"` //nolint:modernize // JSON writes it all the same.
		Pair [2]int    `json:",omitempty"`
		Zero time.Time `json:",omitzero"`
		None [0]int    `json:",omitempty"`
	}
	lacks[omitting](t, `{"When":null,"Pair":[]}`, "")
	lacks[omitting](t, `{"Pair":[]}`, "When")
	lacks[omitting](t, `{"When":null}`, "Pair")

	type Audit struct {
		By string
		*Other
		Note string `json:",omitempty"`
	}
	type audited struct{ *Audit }
	lacks[audited](t, `{}`, "")
	lacks[audited](t, `{"By":""}`, "")
	lacks[audited](t, `{"Note":"n"}`, "By")
	lacks[audited](t, `{"ID":1}`, "By")

	lacks[[]defaulted](t, `[{"A":1,"B":2},{"A":1}]`, "B")
}

func TestTwoReleasesSettleOnTheEntryOfTheOneThatAddsAField(t *testing.T) {
	type before struct {
		Nick string `json:",omitempty"`
		Name string
		Age  int `json:",omitzero"`
	}
	type after struct {
		before
		Banned bool
		Plan   string
	}
	older, err := codecOf[before](t).Marshal(before{Name: "a"})
	require.NoError(t, err)
	lacks[after](t, string(older), "Plan")
	for _, banned := range []bool{false, true} {
		newer, err := codecOf[after](t).Marshal(after{before{Name: "a"}, banned, "gold"})
		require.NoError(t, err)
		lacks[before](t, string(newer), "")
	}
}

type (
	// These encode and compare only their IDs.
	account struct {
		ID      int
		Email   string
		balance int
		notes   []string
	}
	accounts []account

	// decimal has several forms for one number.
	decimal struct {
		digits *big.Int
		tens   int64
	}
	message struct{ state int } //nolint:unused // Only reflection looks at it.
)

func (a account) MarshalJSON() ([]byte, error)     { return json.Marshal(a.ID) }
func (a *account) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, &a.ID) }
func (a account) Equal(b account) bool             { return a.ID == b.ID }
func (a accounts) MarshalJSON() ([]byte, error)    { return json.Marshal([]account(a)) }
func (a accounts) Equal(b accounts) bool           { return len(a) == len(b) }
func (*message) ProtoReflect()                     {}

func (d decimal) MarshalJSON() ([]byte, error) {
	return json.Marshal(d.digits.Int64() * int64(math.Pow10(int(d.tens))))
}
func (d *decimal) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, &d.digits) }

func TestAnEqualMethodDoesNotExcuseAFieldThatIsLeftOut(t *testing.T) {
	refused(t, account{ID: 1, Email: "café"}, "field Email")
	refused(t, &account{ID: 1, balance: 5}, "field balance")
	refused(t, accounts{{ID: 1, notes: []string{"café"}}}, "field notes")
	same(t, account{ID: 1, notes: []string{}})
	same(t, decimal{big.NewInt(1), 2})
	same(t, struct {
		R *big.Rat
		F *big.Float
		P netip.Prefix
		A netip.AddrPort
	}{big.NewRat(4, 2), big.NewFloat(0.5), netip.MustParsePrefix("10.0.0.0/8"), netip.MustParseAddrPort("[::1%lo]:1")})
	refused(t, struct {
		time.Time
		note string
	}{time.Now(), "café"}, "field note")
	same(t, struct{ time.Time }{time.Now().Truncate(time.Second)})
}

func TestTheRefusalOfAProtobufMessageSaysToSetACodec(t *testing.T) {
	for _, err := range []error{refusal[*message](), refusal[struct{ Messages []*message }]()} {
		assert.ErrorContains(t, err, "Set Config.Codec to one that calls proto.Marshal")
		assert.NotContains(t, err.Error(), "tag it")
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
