package microvm

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/warren-vm/warren/testkit/ensure"
)

func TestATurnEndsWhenItIsDoneOrTakesTooLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		one, began := make(turns, 1), time.Now()
		slow := ensure.Value(one.take(t.Context(), time.Second))
		quick := ensure.Value(one.take(t.Context(), time.Hour))
		if waited := time.Since(began); waited != time.Second {
			t.Errorf("the second turn came after %s", waited)
		}

		slow() // which must not end the second turn too
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if _, err := one.take(ctx, time.Hour); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("a turn beside another gave %v", err)
		}

		quick()
		if len(one) != 0 {
			t.Error("a turn that is done is still taken")
		}
	})
}
