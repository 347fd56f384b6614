"""An OpenAI-compatible server for one language model. Its modules need the `serve` extra.

A request passes `guards` and is read by `schema`. `service` turns it into jobs for one of the `engines`, which choose
each token by `sampling`. `answers` turns the tokens into text, which `completions` or `responses` puts in the API's
form. `app` has the routes.
"""
