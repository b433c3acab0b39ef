#!/bin/bash
[[ $(cat /app/answer) == "hello world" && $(stat -c %u /app/answer) == 1234 ]] &&
    [[ $(cat /app/seen-in-build) == "$FROM_IMAGE" ]]
echo $((!$?)) > /logs/verifier/reward.txt
