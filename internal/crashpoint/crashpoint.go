// Package crashpoint lets a test kill a real process at a chosen step.
//
// In a program built with the tag "crashpoints", Reach(name) kills the process with SIGKILL if a
// file called name exists in the directory that $WARREN_CRASHPOINTS names. It removes the file
// first, so the restarted process passes the same point. If the file holds a process ID, that
// process is killed instead. In any other build Reach does nothing.
package crashpoint

// Variable is the environment variable that names the directory of armed points.
const Variable = "WARREN_CRASHPOINTS"
