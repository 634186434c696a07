package serve

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"net/http"
	"strconv"
	"time"

	"github.com/warren-vm/warren/internal/contract/envd"
)

const defaultKeepalive = 90 * time.Second

// Stream sends the messages of a reply. They are buffered until Flush, or the end of the call.
type Stream struct {
	w         http.ResponseWriter
	control   *http.ResponseController
	keepalive time.Duration
	buf       []byte
}

func newStream(w http.ResponseWriter, r *http.Request) *Stream {
	w.Header().Set("Content-Type", envd.ContentTypeStream)
	s := &Stream{w: w, control: http.NewResponseController(w), keepalive: defaultKeepalive}
	if seconds, err := strconv.ParseUint(r.Header.Get(envd.HeaderKeepalive), 10, 31); err == nil && seconds > 0 {
		s.keepalive = time.Duration(seconds) * time.Second
	}
	return s
}

// Header returns the reply's headers, which can change until the first message.
func (s *Stream) Header() http.Header { return s.w.Header() }

// Send sends a message.
func (s *Stream) Send(message any) error { return s.send(0, message) }

// SendBytes sends the JSON text made of prefix, data in base64, and suffix. Bulk output goes this
// way, which copies it once.
func (s *Stream) SendBytes(prefix string, data []byte, suffix string) error {
	s.buf = envd.AppendFrameHeader(s.buf[:0], 0, len(prefix)+base64.StdEncoding.EncodedLen(len(data))+len(suffix))
	s.buf = append(base64.StdEncoding.AppendEncode(append(s.buf, prefix...), data), suffix...)
	_, err := s.w.Write(s.buf)
	return err
}

// Flush hands the buffered messages to the network.
func (s *Stream) Flush() error { return s.control.Flush() }

// Await waits for ready, and sends the keepalive message whenever the stream has been idle too long.
func (s *Stream) Await(ctx context.Context, ready <-chan struct{}, keepalive any) error {
	idle := time.NewTimer(s.keepalive)
	defer idle.Stop()
	for {
		select {
		case <-ready:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-idle.C:
		}
		if err := s.Send(keepalive); err != nil {
			return err
		}
		if err := s.Flush(); err != nil {
			return err
		}
		idle.Reset(s.keepalive)
	}
}

func (s *Stream) send(flags byte, message any) error {
	payload, err := json.Marshal(message)
	if err != nil {
		return err
	}
	s.buf = envd.AppendFrame(s.buf[:0], flags, payload)
	_, err = s.w.Write(s.buf)
	return err
}

func (s *Stream) end(err error) {
	var trailer envd.Trailer
	if err != nil {
		trailer.Error = Classify(err)
	}
	_ = s.send(envd.FlagEnd, trailer) // fails only if the caller has gone
}
