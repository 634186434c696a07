package usage

import (
	"slices"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// mergedSpans bounds the spans of an item that stands for many.
const mergedSpans = 128

// shrink makes room in a full outbox, and keeps all the CPU time that it can. It leaves alone the items that
// were in a reply, since Raft may have them, and would count them again inside a later one. The caller holds mu.
func (o *Outbox) shrink() {
	first := slices.IndexFunc(o.waiting, func(w waitingItem) bool { return w.Seq > o.offered })
	if first < 0 {
		return
	}
	offered, room := o.waiting[:first:first], o.maxBytes*3/4
	rest := mergeByVM(o.waiting[first:], mergedSpans)
	if bytesOf(rest) > room {
		rest = mergeByVM(rest, maxSpans)
	}
	o.waiting = append(offered, dropOldest(rest, bytesOf(rest)-room)...)
	o.waitingBytes = bytesOf(o.waiting)
	o.rewrite()
}

func bytesOf(items []waitingItem) (total int) {
	for _, w := range items {
		total += w.bytes
	}
	return total
}

func sized(item hostrpc.Activity) waitingItem {
	return waitingItem{item, len(line{Item: &item}.encode())}
}

// dropDetail leaves only what usage and a record's figures need.
func dropDetail(item *hostrpc.Activity) {
	item.Omitted, item.Events, item.Egress = item.Omitted+len(item.Events)+len(item.Egress), nil, nil
}

// mergeByVM returns one item without detail for each VM, in the place of its last, with up to most spans.
func mergeByVM(items []waitingItem, most int) []waitingItem {
	byVM := map[hostrpc.VM]hostrpc.Activity{}
	for _, w := range items {
		item, earlier := w.Activity, byVM[w.VM]
		dropDetail(&item)
		for _, span := range item.CPU {
			earlier.CPU = appendSpan(earlier.CPU, span, most)
		}
		item.CPU, item.Omitted, item.Untold = earlier.CPU, item.Omitted+earlier.Omitted, item.Untold.Cover(earlier.Untold)
		byVM[w.VM] = item
	}
	merged := make([]waitingItem, 0, len(byVM))
	for _, w := range items {
		if item := byVM[w.VM]; item.Seq == w.Seq {
			merged = append(merged, sized(item))
		}
	}
	return merged
}

// dropOldest replaces that many bytes of items by one that says which period they told of. It takes over a
// hundred thousand VMs to come to that.
func dropOldest(items []waitingItem, bytes int) []waitingItem {
	if bytes <= 0 {
		return items
	}
	var lost hostrpc.Activity
	for ; bytes > 0; items = items[1:] {
		w := items[0]
		lost.Seq, lost.Untold, bytes = w.Seq, lost.Untold.Cover(w.Untold), bytes-w.bytes
		for _, span := range w.CPU {
			lost.Untold = lost.Untold.Cover(hostrpc.Period{From: span.From, To: span.To})
		}
	}
	return append([]waitingItem{sized(lost)}, items...)
}
