package volume

import (
	"bytes"
	"encoding/binary"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
)

// A receipt is the outcome of a session's last change. It is written in the same transaction, so a
// home has both or neither.

// receiptLife is far longer than a guest keeps repeating a request.
const receiptLife = time.Hour

func encodeReceipt(at int64, r fileop.Result) []byte {
	return fileop.AppendFixed(number(uint64(at)), r)
}

func (x *index) putReceipt(session string, r fileop.Result) {
	x.put(receiptsBucket, []byte(session), encodeReceipt(x.now, r))
}

func (x *index) receipt(session string) (r fileop.Result, ok bool) {
	value := x.Bucket(receiptsBucket).Get([]byte(session))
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

// expireReceipts needs mu locked.
func (t *tree) expireReceipts() error {
	var expired [][]byte
	err := t.read(func(x *index) error {
		return x.Bucket(receiptsBucket).ForEach(func(session, value []byte) error {
			if time.Since(time.Unix(0, int64(binary.BigEndian.Uint64(value)))) > receiptLife {
				expired = append(expired, bytes.Clone(session))
			}
			return nil
		})
	})
	if err != nil || len(expired) == 0 {
		return err
	}
	return t.update(func(x *index) error {
		for _, session := range expired {
			x.delete(receiptsBucket, session)
		}
		return nil
	})
}
