package hostrpc

// ParallelBuilds is how many calls of Build a host with that many CPUs runs at once. The leader sends it no more, so
// that the others wait where teams take turns and any host can take them.
func ParallelBuilds(cpus int) int { return max(2, cpus/2) }
