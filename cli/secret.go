package cli

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
)

// maxSecretBytes is BuildKit's limit on one secret.
const maxSecretBytes = 500 << 10

// readSecrets returns the values that the flags --secret name, by their IDs.
func readSecrets(flags []string) (map[string][]byte, error) {
	secrets := map[string][]byte{}
	for i, flag := range flags {
		id, value, err := readSecret(flag)
		if err == nil && len(value) > maxSecretBytes {
			err = fmt.Errorf("it is larger than %d KiB", maxSecretBytes>>10)
		}
		if err != nil { // the flag is not quoted, since it may hold the value by mistake
			return nil, fmt.Errorf("--secret number %d: %w", i+1, err)
		}
		secrets[id] = value
	}
	return secrets, nil
}

// readSecret takes a flag as `docker build` does. An ID alone names a variable if that is set, and otherwise a file.
func readSecret(flag string) (id string, value []byte, err error) {
	usage := errors.New("write it as id=ID,src=FILE or id=ID,env=VARIABLE")
	fields, err := csv.NewReader(strings.NewReader(flag)).Read()
	if err != nil {
		return "", nil, usage
	}
	var kind, file, variable string
	keys := map[string]*string{"id": &id, "type": &kind, "src": &file, "source": &file, "env": &variable}
	for _, field := range fields {
		key, text, ok := strings.Cut(field, "=")
		into := keys[strings.ToLower(key)]
		if !ok || into == nil {
			return "", nil, usage
		}
		*into = text
	}
	if id == "" || kind != "" && kind != "file" && kind != "env" {
		return "", nil, usage
	}
	if _, isSet := os.LookupEnv(id); variable != "" || kind == "env" || kind == "" && file == "" && isSet {
		variable = cmp.Or(variable, file, id)
		text, ok := os.LookupEnv(variable)
		if !ok {
			return "", nil, errors.New("its variable is not set")
		}
		return id, []byte(text), nil
	}
	f, err := os.Open(cmp.Or(file, id))
	if err != nil {
		return "", nil, err
	}
	defer f.Close()
	value, err = io.ReadAll(io.LimitReader(f, maxSecretBytes+1))
	return id, value, err
}
