if exists('b:current_syntax') | finish | endif

syntax keyword mscclKeyword algorithm and else ensure for if import in let not or procedure require scratch
" `by` is not reserved, so it counts only between the end of a range and a stride.
syntax match mscclKeyword /\v%([])_[:alnum:]] )@<=by\ze +%(in>)@![-~(_[:alnum:]]/
syntax keyword mscclBuffer input output
syntax match mscclFunction /\v<\h\w*\ze\s*\(/
" A setting's word is not reserved, so it counts only at the start of a statement.
syntax match mscclSetting /\v%(%(^|[{;])\s*)@<=%(ranks|chunks|root|protocol|sizes|stages|channel|block|instances)\ze\s+%(\+?\=)@!\S/
syntax match mscclProtocol /\v%(<protocol\s+)@<=\a\w*/
syntax match mscclCollective /\v%(:\s*)@<=\a[-_[:alnum:]]*/
syntax match mscclNumber /\v<\d\w*/
syntax match mscclComment /#.*/ contains=@Spell
syntax region mscclString start=/"/ end=/"\|$/ contains=mscclPlaceholder
syntax match mscclPlaceholder /{\w\+}/ contained

highlight default link mscclKeyword Keyword
highlight default link mscclBuffer Special
highlight default link mscclFunction Function
highlight default link mscclSetting PreProc
highlight default link mscclProtocol Constant
highlight default link mscclCollective Type
highlight default link mscclNumber Number
highlight default link mscclComment Comment
highlight default link mscclString String
highlight default link mscclPlaceholder Special

let b:current_syntax = 'msccl'
