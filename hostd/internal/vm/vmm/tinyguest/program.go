package tinyguest

import (
	"debug/elf"
	"encoding/binary"
)

// Where the guest has its parts. Its pages of data begin above them, at FirstPage.
const (
	codeAddress   = 0x100000
	tablesAddress = 0x102000 // the page below holds the current command
	mappedGiB     = 8
)

// code answers once, and then carries out commands from the serial port. Firecracker enters it in 64-bit
// mode. rbx points to the command, and ebp counts the answers.
var code = []byte{
	0xb8, 0x00, 0x20, 0x10, 0x00, //             mov eax, tablesAddress
	0x0f, 0x22, 0xd8, //                         mov cr3, rax
	0xbb, 0x00, 0x10, 0x10, 0x00, //             mov ebx, 0x101000
	0x31, 0xed, //                               xor ebp, ebp
	0x8d, 0x85, 0x80, 0x00, 0x00, 0x00, // answer: lea eax, [rbp+firstAnswer]
	0x66, 0xba, 0xf8, 0x03, //                   mov dx, 0x3f8
	0xee,       //                               out dx, al
	0xff, 0xc5, //                               inc ebp
	0x31, 0xc9, //                               xor ecx, ecx
	0xb2, 0xfd, //                       wait:   mov dl, 0xfd
	0xec,       //                               in al, dx
	0xa8, 0x01, //                               test al, 1
	0x74, 0xf9, //                               jz wait
	0xb2, 0xf8, //                               mov dl, 0xf8
	0xec,             //                         in al, dx
	0x88, 0x04, 0x0b, //                         mov [rbx+rcx], al
	0xff, 0xc1, //                               inc ecx
	0x83, 0xf9, 0x1c, //                         cmp ecx, the size of a command
	0x75, 0xec, //                               jne wait
	0x3b, 0x6b, 0x14, //                         cmp ebp, [rbx+Number]
	0x75, 0x3b, //                               jne fail
	0x48, 0x8b, 0x3b, //                         mov rdi, [rbx+Address]
	0x8b, 0x73, 0x08, //                         mov esi, [rbx+Runs]
	0x8b, 0x53, 0x10, //                         mov edx, [rbx+GapPages]
	0x48, 0xc1, 0xe2, 0x0c, //                   shl rdx, 12
	0x8b, 0x4b, 0x0c, //                 run:    mov ecx, [rbx+RunPages]
	0x80, 0x7b, 0x18, 0x00, //                   cmp byte [rbx+Check], 0
	0x75, 0x0e, //                               jne check
	0x48, 0x89, 0x3f, //                 write:  mov [rdi], rdi
	0x48, 0x81, 0xc7, 0x00, 0x10, 0x00, 0x00, // add rdi, 4096
	0xe2, 0xf4, //                               loop write
	0xeb, 0x0e, //                               jmp gap
	0x48, 0x39, 0x3f, //                 check:  cmp [rdi], rdi
	0x75, 0x12, //                               jne fail
	0x48, 0x81, 0xc7, 0x00, 0x10, 0x00, 0x00, // add rdi, 4096
	0xe2, 0xf2, //                               loop check
	0x48, 0x01, 0xd7, //                 gap:    add rdi, rdx
	0xff, 0xce, //                               dec esi
	0x75, 0xd4, //                               jnz run
	0xeb, 0x9d, //                               jmp answer
	0xb0, 0xfe, //                       fail:   mov al, 0xfe
	0xe6, 0x64, //                               out 0x64, al, which resets the machine
	0xeb, 0xfa, //                               jmp fail
}

// command is what the guest reads from its serial port.
type command struct {
	Address                  uint64 // of the word in the first page
	Runs, RunPages, GapPages uint32
	Number                   uint32
	Check                    uint32
}

// firstAnswer is the byte that the guest prints when it has booted. Each later answer is the next byte.
// None is ASCII, so the VMM's own log on the same console cannot be taken for one.
const firstAnswer = 0x80

// Kernel returns the guest as an ELF file, which a VMM boots in place of Linux.
func Kernel() []byte {
	const page, presentWritableUsed, large = 4096, 0x63, 0x80
	image := make([]byte, tablesAddress-codeAddress+(2+mappedGiB)*page)
	copy(image, code)
	// Each address maps to itself: the top table, one below it, and one of 2 MiB pages for each GiB.
	tables := image[tablesAddress-codeAddress:]
	set := func(entry int, value uint64) {
		binary.LittleEndian.PutUint64(tables[8*entry:], value|presentWritableUsed)
	}
	set(0, tablesAddress+page)
	for i := range mappedGiB {
		set(512+i, uint64(tablesAddress+(2+i)*page))
	}
	for i := range mappedGiB * 512 {
		set(1024+i, uint64(i)<<21|large)
	}

	const headerBytes, segmentBytes = 64, 56
	file, _ := binary.Append(nil, binary.LittleEndian, struct { // its size is fixed, so this cannot fail
		elf.Header64
		elf.Prog64
	}{
		elf.Header64{
			Ident: [16]byte{0x7f, 'E', 'L', 'F', byte(elf.ELFCLASS64), byte(elf.ELFDATA2LSB), byte(elf.EV_CURRENT)},
			Type:  uint16(elf.ET_EXEC), Machine: uint16(elf.EM_X86_64), Version: uint32(elf.EV_CURRENT),
			Entry: codeAddress, Phoff: headerBytes, Ehsize: headerBytes, Phentsize: segmentBytes, Phnum: 1,
		},
		elf.Prog64{
			Type: uint32(elf.PT_LOAD), Flags: uint32(elf.PF_R | elf.PF_W | elf.PF_X), Off: headerBytes + segmentBytes,
			Vaddr: codeAddress, Paddr: codeAddress, Filesz: uint64(len(image)), Memsz: uint64(len(image)),
		},
	})
	return append(file, image...)
}
