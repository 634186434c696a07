package await

import "runtime"

// callersPerRound is how many callers Pace lets through, for each processor, in one round of Go's scheduler.
const callersPerRound = 4

// turnstile has a slot for each caller that is on its way through. There is one for the process, as there is one scheduler.
var turnstile = make(chan struct{}, callersPerRound*runtime.GOMAXPROCS(0))

// Pace lets the goroutines that are ready run first, and lets only a few callers through each time that
// they have. Work that can come by the thousand calls it before it begins.
//
// Go has no priorities, so all that work would otherwise be ready at once, ahead of users' requests and
// of Raft's heartbeats, and could cost a node its leadership. With processors to spare it takes no time.
func Pace() {
	turnstile <- struct{}{}
	runtime.Gosched()
	<-turnstile
}
