package leader

import "github.com/warren-vm/warren/controlplane/internal/activity"

// Activity returns the counts of this term's starts and failures.
func (l *Leader) Activity() *activity.Log { return l.term.Activity }
