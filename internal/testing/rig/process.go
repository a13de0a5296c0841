package rig

import (
	"os"
	"os/exec"
	"strings"
	"testing"
)

// InOwnProcess runs test in a new process that runs no test but t, which must be a
// top-level test. It is for tests that measure the whole heap, where an earlier test's
// timers can hold its Clients for seconds and let go of them between two readings.
func InOwnProcess(t *testing.T, test func(*testing.T)) {
	t.Helper()
	const isChild = "REDISBATCH_OWN_PROCESS"
	if os.Getenv(isChild) != "" {
		test(t)
		return
	}
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), isChild+"=1")
	output, err := child.CombinedOutput()
	t.Logf("%s", output)
	if err != nil {
		t.Fatal(err)
	}
	if strings.Contains(string(output), "--- SKIP") {
		t.SkipNow()
	}
	if !strings.Contains(string(output), "--- PASS") {
		t.Fatal("the process ran no test")
	}
}
