package exactjson

import (
	"encoding/json"
	"fmt"
	"math"
	"math/big"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// A generator makes types and values. It notes when it has made one that JSON may alter.
type generator struct {
	*rand.Rand
	awkward bool
	odd     bool // It uses oddTypes and oddTags too.
}

func pick[T any](g *generator, from ...T) T { return from[g.IntN(len(from))] }

func (g *generator) typ(depth int) reflect.Type {
	if depth == 0 || g.IntN(4) == 0 {
		if g.odd && g.IntN(3) == 0 {
			return reflect.TypeOf(pick(g, oddTypes...)).Elem()
		}
		return reflect.TypeOf(pick[any](g, new(bool), new(int8), new(int64), new(uint64), new(float32), new(float64), new(string),
			new(string), new([]byte), new(any), new(time.Time), new(big.Int))).Elem()
	}
	switch g.IntN(8) {
	case 0:
		return reflect.PointerTo(g.typ(depth - 1))
	case 1:
		return reflect.SliceOf(g.typ(depth - 1))
	case 2:
		return reflect.ArrayOf(g.IntN(3), g.typ(depth-1))
	case 3:
		return reflect.MapOf(reflect.TypeOf(pick[any](g, "", 0)), g.typ(depth-1))
	}
	fields := make([]reflect.StructField, g.IntN(5))
	for i := range fields {
		tag := pick(g, "", "", "", ",omitempty", ",omitzero", ",string", fmt.Sprint("f", i), fmt.Sprint("<é>", i), "F0", "f1")
		if g.odd && g.IntN(8) == 0 {
			tag = pick(g, oddTags...)
		}
		fields[i] = reflect.StructField{Name: fmt.Sprint("F", i), Type: g.typ(depth - 1), Tag: reflect.StructTag(`json:"` + tag + `"`)}
	}
	return reflect.StructOf(fields)
}

// rarely is true for about one part in twenty, and marks the value as awkward.
func (g *generator) rarely() bool {
	rare := g.IntN(20) == 0
	g.awkward = g.awkward || rare
	return rare
}

func (g *generator) text() string {
	if g.rarely() {
		return pick(g, "caf\xe9", "\xed\xa0\x80", "\xff")
	}
	return pick(g, "", "plain", "\ufffd", `"\`, "<\x00\u2028>", `\ufffd`, `},{"F0":`)
}

func (g *generator) dynamic(depth int) any {
	switch {
	case g.rarely():
		return pick[any](g, 9007199254740993, uint64(math.MaxUint64), []byte("x"), []int{1}, time.Unix(1, 0), struct{ A int }{1}, new(1))
	case depth > 0 && g.IntN(3) == 0:
		return pick[any](g, []any{g.dynamic(depth - 1)}, map[string]any{g.text(): g.dynamic(depth - 1)})
	}
	return pick[any](g, nil, true, g.IntN(1000), g.NormFloat64(), g.text())
}

// fill sets v, which JSON can take the address of unless it is in a map.
func (g *generator) fill(v reflect.Value, inMap bool) {
	switch p := v.Addr().Interface().(type) {
	case *time.Time:
		*p = time.Unix(g.Int64N(4e9), g.Int64N(1e9)).In(time.FixedZone("", 3600*g.IntN(5)))
		return
	case *big.Int:
		p.Lsh(big.NewInt(g.Int64()), 20)
		g.awkward = g.awkward || inMap
		return
	case *error:
		return
	case *any:
		*p = g.dynamic(2)
		return
	}
	switch n := g.IntN(4) - 1; {
	case v.Kind() == reflect.Struct:
		for i := range v.NumField() {
			g.fill(v.Field(i), inMap)
		}
	case v.Kind() == reflect.Array:
		for i := range v.Len() {
			g.fill(v.Index(i), inMap)
		}
	case n < 0: // the zero value
	case v.Kind() == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		g.fill(v.Elem(), false)
		data, _ := json.Marshal(v.Interface())
		g.awkward = g.awkward || string(data) == "null"
	case v.Kind() == reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), n, n))
		for i := range n {
			g.fill(v.Index(i), false)
		}
	case v.Kind() == reflect.Map:
		v.Set(reflect.MakeMap(v.Type()))
		for range n {
			key, value := reflect.New(v.Type().Key()).Elem(), reflect.New(v.Type().Elem()).Elem()
			g.fill(key, true)
			g.fill(value, true)
			v.SetMapIndex(key, value)
		}
	case v.Kind() == reflect.String:
		v.SetString(g.text())
	case v.CanInt():
		v.SetInt(int64(g.Uint64()))
	case v.CanUint():
		v.SetUint(g.Uint64())
	case v.CanFloat():
		v.SetFloat(g.NormFloat64())
	default:
		v.SetBool(true)
	}
}

// spell writes out all that a program could tell v by, apart from what the promise
// leaves open: nil or empty, a time's zone, and the type of a number in an interface.
func spell(v reflect.Value) string {
	switch x := v.Interface().(type) {
	case time.Time:
		return fmt.Sprint("time ", x.UnixNano())
	case big.Int:
		if v.Kind() != reflect.Interface {
			return x.String()
		}
	}
	var parts []string
	switch v.Kind() {
	case reflect.Interface, reflect.Pointer:
		switch e := v.Elem(); {
		case v.IsNil():
			return "nil"
		case e.CanFloat() && e.Float() == math.Trunc(e.Float()):
			return fmt.Sprintf("%.0f", e.Float())
		case e.CanInt() || e.CanUint():
			return fmt.Sprint(e)
		default:
			return e.Type().String() + spell(e)
		}
	case reflect.Struct:
		for i := range v.NumField() {
			parts = append(parts, spell(v.Field(i)))
		}
	case reflect.Slice, reflect.Array:
		for i := range v.Len() {
			parts = append(parts, spell(v.Index(i)))
		}
	case reflect.Map:
		for key, value := range v.Seq2() {
			parts = append(parts, spell(key)+":"+spell(value))
		}
		slices.Sort(parts)
	default:
		return fmt.Sprintf("%#v", v)
	}
	return "{" + strings.Join(parts, ",") + "}"
}

func TestWhatIsStoredComesBackAndOrdinaryValuesAreStored(t *testing.T) {
	g := &generator{Rand: rand.New(rand.NewPCG(rig.Seed(t), 0))}
	var refusedTypes, refusedValues, stored int
	for range 1000 {
		typ := g.typ(3)
		c, err := newCodec(typ)
		if err != nil {
			require.ErrorContains(t, err, "same name")
			refusedTypes++
			continue
		}
		for range 5 {
			v, back := reflect.New(typ).Elem(), reflect.New(typ)
			g.awkward = false
			g.fill(v, false)
			data, err := c.marshal(v)
			if err != nil {
				require.True(t, g.awkward, "%v: %s: %v", typ, spell(v), err)
				refusedValues++
				continue
			}
			require.NoError(t, c.unmarshal(data, back.Interface()))
			require.Equal(t, spell(v), spell(back.Elem()), "%v: %s", typ, data)
			if !strings.Contains(typ.String(), "big.Int") {
				plain, _ := json.Marshal(v.Interface())
				require.Equal(t, string(plain), string(data))
			}
			stored++
		}
	}
	t.Logf("%d values stored, %d refused; %d types refused", stored, refusedValues, refusedTypes)
	assert.Positive(t, min(refusedTypes, refusedValues))
	assert.Greater(t, stored, 2500)
}
