package rig

import (
	"fmt"
	"reflect"
	"regexp"
	"runtime/pprof"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redisbatch/redisbatch"
)

var (
	module = regexp.QuoteMeta(reflect.TypeFor[redisbatch.Client]().PkgPath())

	// moduleFrame matches a frame of any package of the module in a goroutine profile.
	moduleFrame = regexp.MustCompile(`(?m)\t` + module + `[./_].*$`)
	// testFrame matches the frames of tests and of the packages that serve them.
	testFrame = regexp.MustCompile(`_test\.go:|\t` + module + `/(clustertest|internal/testing/\w+)\.`)
)

// Goroutines counts the goroutines that the library has started, in any of its
// packages: those whose outermost frame in this module is not test code.
// Parallel tests see one another's, and need [OwnGoroutines].
func Goroutines() int { return countGoroutines("") }

// OwnGoroutines labels the calling goroutine, and returns a func that is like
// [Goroutines] but counts only its descendants. A goroutine that a timer starts
// descends from nobody.
func OwnGoroutines(t testing.TB) func() int {
	pprof.SetGoroutineLabels(pprof.WithLabels(t.Context(), pprof.Labels("test", t.Name())))
	label := fmt.Sprintf("%q:%q", "test", t.Name())
	return func() int { return countGoroutines(label) }
}

func countGoroutines(label string) (total int) {
	var profile strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&profile, 1) // a Builder does not fail
	_, records, _ := strings.Cut(profile.String(), "\n")
	for record := range strings.SplitSeq(records, "\n\n") {
		if !strings.Contains(record, label) {
			continue
		}
		if frames := moduleFrame.FindAllString(record, -1); len(frames) > 0 && !testFrame.MatchString(frames[len(frames)-1]) {
			count, _, _ := strings.Cut(record, " ")
			n, err := strconv.Atoi(count)
			if err != nil {
				panic("the format of the goroutine profile has changed: " + record)
			}
			total += n
		}
	}
	return total
}

// Eventually reports whether condition comes to hold within half a minute. That
// allows for a slow machine, and for go-redis's goroutines that sleep between dial
// attempts and so outlive a closed client. It asks less and less often, because
// in virtual time the asking is all that a wait costs.
func Eventually(condition func() bool) bool {
	deadline := time.Now().Add(30 * time.Second)
	for pause := 250 * time.Microsecond; !condition(); pause = min(2*pause, 100*time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(pause)
	}
	return true
}
