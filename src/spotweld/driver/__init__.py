"""The torch.compile backend: from Dynamo's graph to a function that runs Plans."""
