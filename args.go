package redisbatch

import (
	"encoding"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"time"

	"github.com/redisbatch/redisbatch/internal/resp"
)

// checkArgs checks the key and args of a command. It returns the args as values of
// the basic types, and about how many bytes they take.
func checkArgs(key string, args []any) (_ []any, size int, err error) {
	total, longest := int64(0), len(key)
	for _, arg := range args {
		length := 8 // of a number
		switch value := arg.(type) {
		case string:
			length = len(value)
		case []byte:
			length = len(value)
		default:
			if !isBasic(arg) {
				if args, err = flatten(args); err != nil {
					return nil, 0, err
				}
				return checkArgs(key, args)
			}
		}
		total, longest = total+int64(resp.ArgSize(length)), max(longest, length)
	}
	switch {
	case longest > maxArgument:
		return nil, 0, errTooLarge
	case total+int64(len(key)) > maxRequest || len(args) > maxArgs:
		return nil, 0, errHugeRequest
	}
	return args, int(total), nil
}

func isBasic(arg any) bool {
	switch arg.(type) {
	case string, []byte, int, int8, int16, int32, int64, uint, uint8, uint16, uint32, uint64, float32, float64, bool:
		return true
	}
	return false
}

// flatten converts args to the basic types, with slices and maps replaced by what they hold.
func flatten(args []any) (flat []any, err error) {
	for i, arg := range args {
		start := len(flat)
		_, marshals := arg.(encoding.BinaryMarshaler)
		switch v := reflect.ValueOf(arg); {
		case !marshals && v.Kind() == reflect.Slice && !isBytes(v):
			for j := range v.Len() {
				flat = append(flat, v.Index(j).Interface())
			}
		case !marshals && v.Kind() == reflect.Map && v.Type().Key().Kind() == reflect.String:
			for key, value := range v.Seq2() {
				flat = append(flat, key.String(), value.Interface())
			}
		default:
			flat = append(flat, arg)
		}
		for j := start; j < len(flat); j++ {
			if flat[j], err = toBasic(flat[j]); err != nil {
				return nil, invalid(fmt.Sprintf("argument %d %v", i+1, err))
			}
		}
	}
	return flat, nil
}

// isBytes also accepts the named types, such as net.IP and json.RawMessage.
func isBytes(v reflect.Value) bool {
	return v.Kind() == reflect.Slice && v.Type().Elem() == reflect.TypeFor[byte]()
}

// toBasic converts one value. Its errors complete the words "argument n".
func toBasic(arg any) (any, error) {
	v := reflect.ValueOf(arg)
	if arg == nil || v.Kind() == reflect.Pointer && v.IsNil() {
		return nil, errors.New("holds nil")
	}
	switch value := arg.(type) {
	case time.Time:
		return value.Format(time.RFC3339Nano), nil
	case *time.Time:
		return toBasic(*value)
	case time.Duration:
		return nil, errors.New("holds a time.Duration: pass its Seconds or Milliseconds as an integer, whichever the command takes")
	case encoding.BinaryMarshaler:
		data, err := value.MarshalBinary()
		if err != nil { // its text may quote the value
			return nil, fmt.Errorf("holds a %T whose MarshalBinary failed with a %T", arg, err)
		}
		return slices.Clone(data), nil // the next call may reuse a buffer
	}
	switch {
	case isBasic(arg):
		return arg, nil
	case isBytes(v):
		return v.Bytes(), nil
	}
	return nil, fmt.Errorf("holds a %T: pass a string, []byte, integer, float, bool, time.Time or "+
		"encoding.BinaryMarshaler, or one slice or string-keyed map of those", arg)
}

// appendArgs appends args, which checkArgs has returned.
func appendArgs(request []byte, args []any) []byte {
	var digits [32]byte
	for _, arg := range args {
		text := digits[:0]
		switch value := arg.(type) {
		case string:
			request = resp.AppendArg(request, value)
			continue
		case []byte:
			text = value
		case bool:
			text = append(text, '0')
			if value {
				text[0] = '1'
			}
		case int, int8, int16, int32, int64:
			text = strconv.AppendInt(text, reflect.ValueOf(arg).Int(), 10)
		case float32, float64:
			text = strconv.AppendFloat(text, reflect.ValueOf(arg).Float(), 'f', -1, 64)
		default:
			text = strconv.AppendUint(text, reflect.ValueOf(arg).Uint(), 10)
		}
		request = resp.AppendArg(request, text)
	}
	return request
}
