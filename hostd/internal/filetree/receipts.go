package filetree

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
)

// receiptLife is far longer than a guest keeps repeating a request.
const receiptLife = time.Hour

// receipt is the outcome of a session's last change. Those of changes that would do harm if
// repeated outlive hostd: in the index if it was changed anyway, and as an intent for an append.
type receipt struct {
	fileop.Result
	at time.Time
}

// intent is noted before an append, and again after it. It is not synced, as the bytes are not.
type intent struct {
	ID     uint64 `json:"id"`
	Node   uint64 `json:"node"`
	Offset int64  `json:"offset"`
	Bytes  int64  `json:"bytes"`
	Done   bool   `json:"done"`
}

// intentBytes is the size of every intent, so that one write replaces it whole.
const intentBytes = 256

func (t *tree) intentPath(session string) string { return filepath.Join(t.dir, appendsDir, session) }

func (t *tree) noteIntent(session string, in intent) error {
	text, err := json.Marshal(in)
	if err != nil {
		return err
	}
	for len(text) < intentBytes {
		text = append(text, ' ')
	}
	f, err := os.OpenFile(t.intentPath(session), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(text)
	return errors.Join(err, f.Close())
}

// appendOnce needs mu locked.
func (t *tree) appendOnce(session string, file fileop.Attr, req fileop.Request) error {
	in := intent{ID: req.ID, Node: file.Node, Offset: file.Size, Bytes: int64(len(req.Data))}
	if err := t.noteIntent(session, in); err != nil {
		return err
	}
	err := t.writeData(file, file.Size, req.Data)
	if in.Done = true; err != nil {
		in.Bytes = 0
	}
	return errors.Join(err, t.noteIntent(session, in))
}

func (x *index) putReceipt(session string, r fileop.Result) {
	x.put(receiptsBucket, []byte(session), fileop.AppendFixed(number(uint64(x.now)), r))
}

// loadReceipts settles an append that a crash interrupted. It was the tree's last change, so the
// file's size tells how much of it happened.
func (t *tree) loadReceipts(x *index, sizes map[uint64]int64) error {
	err := x.Bucket(receiptsBucket).ForEach(func(session, value []byte) error {
		result, _, err := fileop.CutFixed[fileop.Result](value[8:])
		t.receipts[string(session)] = receipt{result, time.Unix(0, int64(binary.BigEndian.Uint64(value)))}
		return err
	})
	if err != nil {
		return err
	}
	files, err := os.ReadDir(filepath.Join(t.dir, appendsDir))
	if err != nil {
		return err
	}
	for _, f := range files {
		session, in := f.Name(), intent{}
		text, err := os.ReadFile(t.intentPath(session))
		if err != nil {
			return err
		}
		if json.Unmarshal(text, &in) == nil && !in.Done {
			in.Bytes, in.Done = min(max(sizes[in.Node]-in.Offset, 0), in.Bytes), true
			if err := t.noteIntent(session, in); err != nil {
				return err
			}
		}
		last := t.receipts[session]
		if last.at = time.Now(); in.Bytes > 0 && in.ID > last.ID {
			last.Result = fileop.Result{ID: in.ID, N: in.Bytes}
		}
		t.receipts[session] = last
	}
	return nil
}

// expireReceipts needs mu locked.
func (t *tree) expireReceipts() error {
	var expired []string
	for session, r := range t.receipts {
		if time.Since(r.at) > receiptLife {
			if err := os.Remove(t.intentPath(session)); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
			expired = append(expired, session)
			delete(t.receipts, session)
		}
	}
	if len(expired) == 0 {
		return nil
	}
	return t.update(func(x *index) error {
		for _, session := range expired {
			x.delete(receiptsBucket, []byte(session))
		}
		return nil
	})
}
