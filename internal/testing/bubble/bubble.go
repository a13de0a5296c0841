// Package bubble starts the synctest bubbles of every test in this module.
package bubble

import (
	"runtime"
	"runtime/debug"
	"slices"
	"testing"
	"testing/synctest"
)

// Test is [synctest.Test], on one core if the race detector is on. t must not be parallel.
//
// A bubble's timers share one context of the detector, and a timer that is already due runs
// on the thread that looks at it. So two threads can corrupt that context, which ends the
// process with "ThreadSanitizer: CHECK failed". The detector finds races on one core too.
func Test(t *testing.T, f func(t *testing.T)) {
	t.Helper()
	if UnderRaceDetector() {
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	}
	synctest.Test(t, f)
}

// UnderRaceDetector reports whether the tests were built with -race.
func UnderRaceDetector() bool {
	build, _ := debug.ReadBuildInfo()
	return slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}
