package testnet

import (
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"strings"

	"golang.org/x/net/dns/dnsmessage"
)

func serveDNS() error {
	return serve(DNSIP, 53, answer, func(c net.Conn) {
		var size uint16
		for binary.Read(c, binary.BigEndian, &size) == nil {
			query := make([]byte, size)
			if _, err := io.ReadFull(c, query); err != nil {
				return
			}
			reply := answer(query)
			_, _ = c.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
		}
	})
}

func answer(query []byte) []byte {
	var m dnsmessage.Message
	if m.Unpack(query) != nil || len(m.Questions) != 1 {
		return nil
	}
	m.Response, m.RecursionAvailable, m.Additionals = true, true, nil
	q := m.Questions[0]
	owner, ip := q.Name, WebIP
	switch name := strings.ToLower(q.Name.String()); {
	case name == WebName+".":
	case name == PrivateName+".":
		ip = PrivateIPs[0]
	case strings.HasSuffix(name, "."+WebName+"."):
		owner, ip = dnsmessage.MustNewName("edge.cdn.test."), OtherWebIP
		m.Answers = []dnsmessage.Resource{{
			Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class},
			Body:   &dnsmessage.CNAMEResource{CNAME: owner},
		}}
	default:
		m.RCode = dnsmessage.RCodeNameError
	}
	if m.RCode == dnsmessage.RCodeSuccess && q.Type == dnsmessage.TypeA {
		m.Answers = append(m.Answers, dnsmessage.Resource{
			Header: dnsmessage.ResourceHeader{Name: owner, Class: q.Class},
			Body:   &dnsmessage.AResource{A: netip.MustParseAddr(ip).As4()},
		})
	}
	reply, _ := m.Pack()
	return reply
}
