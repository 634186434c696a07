import {
  to       = warren_secret.openai
  identity = { id = "<ID>" }
}
