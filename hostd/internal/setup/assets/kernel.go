package assets

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/klauspost/compress/zstd"
)

// Offsets in a bzImage, from the x86 boot protocol.
const (
	setupSectorsAt  = 0x1f1
	headerMagicAt   = 0x202
	payloadOffsetAt = 0x248
	payloadLengthAt = 0x24c
)

// extractVmlinux returns the ELF kernel inside a bzImage. Firecracker boots nothing else, and QEMU
// saves the time that an emulated guest takes to decompress itself.
func extractVmlinux(image []byte) ([]byte, error) {
	if len(image) < payloadLengthAt+4 || !bytes.HasPrefix(image[headerMagicAt:], []byte("HdrS")) {
		return nil, errors.New("not a bzImage")
	}
	le := binary.LittleEndian
	start := (int(image[setupSectorsAt])+1)*512 + int(le.Uint32(image[payloadOffsetAt:]))
	end := start + int(le.Uint32(image[payloadLengthAt:])) - 4 // the last four bytes hold the full size
	if end < start || end+4 > len(image) {
		return nil, errors.New("the bzImage is cut short")
	}
	decoder, err := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(1<<30))
	if err != nil {
		return nil, err
	}
	defer decoder.Close()
	kernel, err := decoder.DecodeAll(image[start:end], nil)
	if err != nil {
		return nil, fmt.Errorf("decompress the payload as zstd: %w", err)
	}
	if want := int(le.Uint32(image[end:])); len(kernel) != want || !bytes.HasPrefix(kernel, []byte(elf.ELFMAG)) {
		return nil, fmt.Errorf("the payload is not an ELF file of %d bytes", want)
	}
	return kernel, nil
}
