package exactjson

import (
	"encoding/json"
	"errors"
	"math/rand/v2"
	"net"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	jsonv2 "github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/deepcopy"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

type (
	// Each of these records which of its methods was called, and with what.
	viaText string
	viaBoth string
	viaV2   string
	// scribbler writes to its input, and refuses a number.
	scribbler string
	octet     byte

	Inner struct{ A, B int }
	outer struct {
		*Inner
		C []octet
	}
)

func (v *viaText) UnmarshalText(b []byte) error { *v = viaText("text " + string(b)); return nil }
func (v *viaBoth) UnmarshalText(b []byte) error { *v = viaBoth("text " + string(b)); return nil }
func (v *viaBoth) UnmarshalJSON(b []byte) error { *v = viaBoth("JSON " + string(b)); return nil }
func (v *viaV2) UnmarshalJSONFrom(d *jsontext.Decoder) error {
	*v = "v2"
	return d.SkipValue()
}

func (v *scribbler) UnmarshalJSON(b []byte) error {
	*v = scribbler(b)
	if string(b) != "null" { // That one may be a global of encoding/json's.
		clear(b)
	}
	return unless(!strings.HasPrefix(string(*v), "1"), errors.ErrUnsupported)
}

// oddTypes and oddTags are where the two decoders are likeliest to part.
var (
	oddTypes = []any{
		new(json.Number), new(json.RawMessage), new(time.Duration), new([2]byte), new(net.IP), new(viaText), new(viaBoth), new(viaV2),
		new(scribbler), new(outer), new(struct{ time.Time }), new(error), new(uint8), new(struct{}),
		new(map[viaText]int), new(map[viaBoth]int), new(map[uint8]string), new(map[float64]int), new(map[bool]int),
	}
	oddTags = []string{
		",embed", ",inline", ",unknown", ",case:strict", ",format:hex", ",omitEmpty", ",string,omitempty", "-,", "a b", "a_b", "'q'", "€", "f0", "K", ",",
	}
	oddTokens = []string{
		`null`, `true`, `0`, `-0`, `1`, `-1`, `1.0`, `1e2`, `256`, `1e39`, `1e999`, `01`, `18446744073709551616`, `""`, `"1"`, `"+1"`, `"01"`, `"-0"`, `" 1"`,
		`"1.5"`, `"0x1p2"`, `"1_0"`, `"NaN"`, `"Inf"`, `".5"`, `"true"`, `"null"`, `"\"a\""`, `"\"\\ud800\""`, `"YQ=="`, `"YQ"`, `"Y\nQ=="`, `"YR=="`, `"\ud800"`, "\"\xff\"",
		`"2020-01-02T03:04:05Z"`, `"2020-01-02T3:04:05,5+24:00"`, `"F0"`, `"f0"`, `"F_0"`, `"\u00461"`, `"\u212a"`, `"ab"`, `"q"`, `"€"`,
		`[]`, `[1,2,3]`, `[null]`, `{}`, `{"A":1,"B":2,"C":[1]}`, `{"1":1,"1":null}`, ` `, `,`,
	}
	jsonToken = regexp.MustCompile(`"(\\.|[^"\\])*"|[-+.\w]+|\[\]|\{\}`)
)

// mutate replaces a token of data, or gives an object its members twice.
func (g *generator) mutate(data []byte) []byte {
	tokens := jsonToken.FindAllIndex(data, -1)
	if len(tokens) == 0 {
		return data
	}
	at := pick(g, tokens...)
	mutant := slices.Concat(data[:at[0]], []byte(pick(g, oddTokens...)), data[at[1]:])
	if data[0] == '{' && g.IntN(4) == 0 {
		return slices.Concat(data[:len(data)-1], []byte(","), mutant[1:])
	}
	return mutant
}

func TestUnmarshalAnswersAsEncodingJSONDoes(t *testing.T) {
	g := &generator{Rand: rand.New(rand.NewPCG(rig.Seed(t), 0)), odd: true}
	var byV2, byV1, refused int
	for range 3000 {
		typ := g.typ(g.IntN(4))
		c, err := newCodec(typ)
		if err != nil {
			continue
		}
		v := reflect.New(typ)
		g.fill(v.Elem(), false)
		original, err := json.Marshal(v.Interface())
		if err != nil {
			original = []byte("null")
		}
		for round := range 10 {
			data := original
			for range (round + 4) / 5 {
				data = g.mutate(data)
			}
			want, got := reflect.New(typ).Interface(), reflect.New(typ).Interface()
			wantErr := json.Unmarshal(slices.Clone(data), want)
			given := slices.Clone(data)
			err := c.unmarshal(given, got)
			require.Equal(t, data, given)
			if wantErr != nil {
				require.EqualError(t, err, wantErr.Error(), "%v: %s", typ, data)
				refused++
				continue
			}
			if err != nil {
				require.ErrorContains(t, err, "lacks field", "%v: %s", typ, data)
			}
			require.True(t, reflect.DeepEqual(want, got), "%v: %s\nwant %#v\n got %#v", typ, data, want, got)
			if !c.needsV1 && jsonv2.Unmarshal(given, reflect.New(typ).Interface(), likeV1) == nil {
				byV2++
			} else {
				byV1++
			}
		}
	}
	t.Logf("%d decoded by json/v2, %d by encoding/json, %d refused", byV2, byV1, refused)
	assert.Greater(t, byV2, byV1)
	assert.Positive(t, min(byV1, refused))
}

// A row is such as services cache.
type row struct {
	ID      int64             `json:"id,string"`
	Name    string            `json:"name"`
	Email   string            `json:"email"`
	Bio     string            `json:"bio"`
	Banned  bool              `json:"banned"`
	Score   float64           `json:"score"`
	Nick    string            `json:"nick,omitempty"`
	Created time.Time         `json:"created"`
	Timeout time.Duration     `json:"timeout"`
	Roles   []string          `json:"roles"`
	Labels  map[string]string `json:"labels"`
	Home    *struct{ Street, City, Zip string }
}

var rowJSON = []byte(`{"id":"123456789","name":"Ada Lovelace","email":"ada.lovelace@example.com","bio":"Wrote the first program for the ` +
	`Analytical Engine, in a note.","banned":false,"score":1234.5,"created":"2020-01-02T03:04:05Z","timeout":5000000000,"roles":["author",` +
	`"admin","reviewer"],"labels":{"locale":"en-GB","plan":"gold","theme":"dark"},"Home":{"Street":"12 St James's Square","City":"London","Zip":"SW1Y 4JH"}}`)

func TestAnOrdinaryRowTakesTheFastWayAndItsCheckAllocatesNothing(t *testing.T) {
	c, err := New[row]()
	require.NoError(t, err)
	assert.False(t, c.codec.needsV1 || c.codec.callsUser)
	require.NoError(t, jsonv2.Unmarshal(rowJSON, new(row), likeV1))
	assert.Zero(t, testing.AllocsPerRun(10, func() { err = c.codec.root.missing(rowJSON) }))
	assert.NoError(t, err)
}

func BenchmarkRow(b *testing.B) {
	c, _ := New[row]()
	kept, _ := c.Unmarshal(rowJSON)
	copier, copied := deepcopy.New[row](true), new(row)
	for name, f := range map[string]func(){
		"Unmarshal":     func() { _, _ = c.Unmarshal(rowJSON) },
		"its check":     func() { _ = c.codec.root.missing(rowJSON) },
		"encoding/json": func() { _ = json.Unmarshal(rowJSON, new(row)) },
		"Marshal":       func() { _, _ = c.Marshal(kept) },
		"a deep copy":   func() { copier.Copy(copied, &kept) },
	} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				f()
			}
		})
	}
}
