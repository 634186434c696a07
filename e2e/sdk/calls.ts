// Prints every call of E2B's JavaScript SDK, as CLASS.METHOD.

import { readFileSync } from 'node:fs'
import ts from 'typescript'

const declarations = readFileSync(new URL('index.d.ts', import.meta.resolve('e2b')), 'utf8')
for (const node of ts.createSourceFile('index.d.ts', declarations, ts.ScriptTarget.Latest).statements) {
  if (!ts.isClassDeclaration(node)) continue
  for (const member of node.members.filter(ts.isMethodDeclaration)) {
    const hidden = ts.getCombinedModifierFlags(member) & ts.ModifierFlags.NonPublicAccessibilityModifier
    if (!hidden && ts.isIdentifier(member.name)) console.log(`${node.name?.text}.${member.name.text}`)
  }
}
