package engine

import (
	"encoding/json"

	"github.com/moby/moby/api/types"
	"github.com/moby/moby/api/types/jsonstream"
)

// Messages is the reply to a pull or a build. It begins with its first message, so that an error
// before that has a status of its own.
type Messages struct {
	r   *Request
	enc *json.Encoder
}

// Messages returns the request's reply as a stream of messages.
func (r *Request) Messages() *Messages { return &Messages{r: r} }

// Send sends one message. A client that has gone shows in the request's context.
func (m *Messages) Send(message jsonstream.Message) {
	if m.enc == nil {
		m.enc = json.NewEncoder(m.r.Begin(types.MediaTypeJSON))
	}
	// docker-py and older clients know an error only by this field.
	old := struct {
		jsonstream.Message
		Text string `json:"error,omitempty"`
	}{Message: message}
	if message.Error != nil {
		old.Text = message.Error.Message
	}
	_ = m.enc.Encode(old)
}

// End returns what the handler should: an error that the stream is too early to carry, or nil.
func (m *Messages) End(err error) error {
	if err == nil || m.enc == nil {
		return err
	}
	m.Send(jsonstream.Message{Error: &jsonstream.Error{Message: err.Error()}})
	return nil
}
