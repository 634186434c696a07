package harnesses

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

type object = map[string]any

// startModel serves OpenAI's Responses API, and returns the variables that point its clients there.
// The model calls one tool, and then answers with what the tool returned.
func startModel(t *testing.T, tool string, arguments object) []string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var request struct {
			Model string
			Input json.RawMessage
		}
		if err := json.NewDecoder(r.Body).Decode(&request); err != nil || r.URL.Path != "/responses" {
			http.Error(w, "this model serves only POST /responses", http.StatusBadRequest)
			return
		}
		output := object{"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": tool, "arguments": string(ensure.Value(json.Marshal(arguments)))}
		if result, found := toolResult(request.Input); found {
			output = object{
				"type": "message", "id": "msg_1", "role": "assistant", "status": "completed",
				"content": []object{{"type": "output_text", "text": result, "annotations": []object{}}},
			}
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(object{
			"id": "resp_1", "object": "response", "created_at": 1, "model": request.Model, "status": "completed", "output": []object{output},
			"parallel_tool_calls": false, "tool_choice": "auto", "tools": []object{},
		})
	}))
	t.Cleanup(server.Close)
	return []string{"OPENAI_BASE_URL=" + server.URL, "OPENAI_API_KEY=unused"}
}

// toolResult finds a tool's output in a request's input. Both can be a string or a list.
func toolResult(input json.RawMessage) (result string, found bool) {
	var items []struct {
		Type   string
		Output json.RawMessage
	}
	_ = json.Unmarshal(input, &items) // a string has no result
	for _, item := range items {
		if item.Type == "function_call_output" {
			if json.Unmarshal(item.Output, &result) != nil {
				result = string(item.Output)
			}
			return result, true
		}
	}
	return "", false
}
