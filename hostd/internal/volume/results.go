package volume

import (
	"bytes"
	"encoding/binary"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
)

// The index keeps the result of each session's last change, so that a repeated request gets the same answer. It is written
// in the change's transaction, so a home has both or neither.

// lastResultLife is far longer than a guest keeps repeating a request.
const lastResultLife = time.Hour

func encodeLastResult(at int64, r fileop.Result) []byte {
	return fileop.AppendFixed(number(uint64(at)), r)
}

func (x *index) putLastResult(session string, r fileop.Result) {
	x.put(lastResultsBucket, []byte(session), encodeLastResult(x.now, r))
}

func (x *index) lastResult(session string) (r fileop.Result, ok bool) {
	value := x.Bucket(lastResultsBucket).Get([]byte(session))
	if len(value) < 8 {
		return r, false
	}
	r, _, err := fileop.CutFixed[fileop.Result](value[8:])
	return r, err == nil
}

// lost reports whether the change with the stamp was lost with a home, and if so the stamp of the last
// change before it that was not.
func (x *index) lost(stamp uint64) (kept uint64, _ bool) {
	start, value := x.Bucket(lossesBucket).Cursor().Seek(number(stamp + 1))
	if start == nil {
		return 0, false
	}
	kept = binary.BigEndian.Uint64(value)
	return kept, stamp > kept
}

// expireLastResults deletes the results that are older than lastResultLife. The caller holds mu for writing.
func (v *volume) expireLastResults() error {
	var expired [][]byte
	err := v.read(func(x *index) error {
		return x.Bucket(lastResultsBucket).ForEach(func(session, value []byte) error {
			if time.Since(time.Unix(0, int64(binary.BigEndian.Uint64(value)))) > lastResultLife {
				expired = append(expired, bytes.Clone(session))
			}
			return nil
		})
	})
	if err != nil || len(expired) == 0 {
		return err
	}
	return v.update(func(x *index) error {
		for _, session := range expired {
			x.delete(lastResultsBucket, session)
		}
		return nil
	})
}
